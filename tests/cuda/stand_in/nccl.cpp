// NCCL on the simulated machine, within one process: non-blocking between threads, or blocking with one thread for all.
//
// A call is two operations on its stream: one hands in the rank's data, and one holds the stream until the peers have
// handed in theirs. So a call that nobody matches hangs as the real one does, and no rank's clock orders another's.
#include <fmt/core.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>
#include <thread>
#include <tuple>
#include <utility>

#include "engine/bfloat16.h"
#include "tests/cuda/stand_in/machine.h"

using stand_in::current_device;
using stand_in::machine;
using stand_in::refuse;

namespace {

using Bytes = std::vector<char>;

// The k-th collective of every rank, or the k-th message from one rank to another.
struct Meeting {
  std::string signature;
  int ranks = 0;
  int called = 0;
  std::map<int, Bytes> given{};
};

struct Clique {
  int size = 0;
  bool one_thread = false;  // from ncclCommInitAll
  int closed = 0;           // ranks that have finalized or aborted
  std::multiset<int> devices{};
  std::map<std::tuple<int, int, std::uint64_t>, std::shared_ptr<Meeting>> meetings{};
};

struct Call {
  std::shared_ptr<stand_in::Stream> stream;
  stand_in::Operation give, take;
};

}  // namespace

struct ncclComm {
  std::shared_ptr<Clique> clique;
  int rank = 0;
  int device = 0;
  bool busy = true;  // a call has returned ncclInProgress, and no poll has seen it end
  bool closed = false;
  std::vector<Call> unqueued{};
  std::map<std::pair<int, int>, std::uint64_t> calls{};  // by sender and receiver; -1, -1 for collectives
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
  std::shared_ptr<int> unfinished = std::make_shared<int>(0);
};

namespace {

thread_local int group_depth = 0;
thread_local std::set<ncclComm_t> grouped;

std::size_t size_of(ncclDataType_t type) {
  return type == ncclUint8 ? 1 : type == ncclBfloat16 ? 2 : type == ncclFloat32 ? 4 : 8;
}

template <class T>
void reduce_as(const Meeting& meeting, ncclRedOp_t op, std::size_t first, std::size_t count, void* out) {
  for (std::size_t i = 0; i < count; ++i) {
    T total{};
    for (const auto& [rank, bytes] : meeting.given) {
      T value;
      std::memcpy(&value, &bytes[(first + i) * sizeof(T)], sizeof(T));
      if (rank == 0 || (op != ncclSum && std::isnan(+total)))  // NCCL uses fmax and fmin, which drop NaN
        total = value;
      else if (op == ncclSum)
        total = static_cast<T>(total + value);
      else
        total = op == ncclMax ? std::max(total, value) : std::min(total, value);
    }
    static_cast<T*>(out)[i] = total;
  }
}

auto reduce(ncclDataType_t type) {
  if (type == ncclUint8) return reduce_as<std::uint8_t>;
  if (type == ncclInt64) return reduce_as<std::int64_t>;
  if (type == ncclBfloat16) return reduce_as<shoal::detail::BFloat16>;  // rounds at each rank, as a ring does
  return type == ncclFloat32 ? reduce_as<float> : reduce_as<double>;
}

struct Request {
  const char* name;
  std::size_t count;
  ncclDataType_t type;
  const void* input;
  std::size_t input_count;
  void* output;
  std::size_t output_count;
  std::size_t in_place_offset = 0;  // elements from the larger buffer's start to the smaller's, if they overlap
  ncclRedOp_t op = ncclSum;
  int root = 0;
  std::pair<int, int> route{-1, -1};
};

const char* objection(const Request& request, const ncclComm& comm, const stand_in::Stream* stream) {
  if (comm.busy) return "the communicator's last call is still in progress";
  if (comm.clique->one_thread && group_depth == 0) return "deadlock: one thread drives several ranks outside a group";
  if (stream == nullptr || stream->device != comm.device) return "the stream is not of the communicator's device";
  if (request.root < 0 || request.root >= comm.clique->size) return "no such rank";
  if (!std::set{ncclUint8, ncclInt64, ncclBfloat16, ncclFloat32, ncclFloat64}.contains(request.type) ||
      !std::set{ncclSum, ncclMax, ncclMin}.contains(request.op)) {
    return "a type or an operation that is not simulated";
  }
  const std::size_t unit = size_of(request.type);
  const auto* input = static_cast<const char*>(request.input);
  const auto* output = static_cast<const char*>(request.output);
  if ((request.input_count > 0 && !machine().owns(comm.device, input, request.input_count * unit)) ||
      (request.output_count > 0 && !machine().owns(comm.device, output, request.output_count * unit))) {
    return "a buffer is not inside memory of the communicator's device";
  }
  const bool overlap = input < output + request.output_count * unit && output < input + request.input_count * unit;
  const bool in_place = std::min(input, output) + request.in_place_offset * unit == std::max(input, output);
  return overlap && !in_place ? "the buffers overlap, but not as an in-place call's do" : nullptr;
}

ncclResult_t submit(ncclComm_t comm, cudaStream_t handle, const Request& request,
                    std::function<void(const Meeting&)> deliver) {
  const auto delay = (std::lock_guard(machine().mutex), machine().settings.late_launch);
  if (comm->rank + 1 == comm->clique->size) std::this_thread::sleep_for(delay);
  const std::lock_guard lock(machine().mutex);
  const auto stream = machine().stream(handle);
  if (const char* why = objection(request, *comm, stream.get())) return refuse(ncclInvalidArgument, request.name, why);
  const bool collective = request.route.first < 0;
  if (collective && request.count == 0) return ncclSuccess;  // dropped, without a word to the peers
  ++machine().counts.collectives;

  const std::string signature = fmt::format(
      "{} of {} elements of type {}, operation {}, root {}", collective ? request.name : "a message", request.count,
      static_cast<int>(request.type), static_cast<int>(request.op), collective ? request.root : 0);
  const std::tuple key{request.route.first, request.route.second, comm->calls[request.route]++};
  auto& slot = comm->clique->meetings[key];
  if (!slot) slot = std::make_shared<Meeting>(Meeting{signature, collective ? comm->clique->size : 2});
  const auto meeting = slot;
  if (meeting->signature != signature) {
    return refuse(ncclInvalidUsage, "mismatch",
                  fmt::format("rank {} calls {}, and another {}", comm->rank, signature, meeting->signature));
  }
  if (collective && meeting->called == 0) ++machine().half_launched;
  if (++meeting->called == meeting->ranks) comm->clique->meetings.erase(key);
  if (collective && meeting->called == meeting->ranks) --machine().half_launched;

  const int seat = collective ? comm->rank : static_cast<int>(request.output != nullptr);  // the sender's is 0
  const auto* input = static_cast<const char*>(request.input);
  const std::size_t bytes = request.input_count * size_of(request.type);
  const auto give = [=] { meeting->given[seat] = Bytes(input, input + bytes); };
  const auto ready = [meeting, aborted = comm->aborted] {
    const auto& settings = machine().settings;
    return *aborted ||
           (std::cmp_equal(meeting->given.size(), meeting->ranks) && !settings.link_down && !settings.peer_lost);
  };
  const auto take = [meeting, deliver = std::move(deliver), aborted = comm->aborted, unfinished = comm->unfinished] {
    if (!*aborted) deliver(*meeting);
    --*unfinished;
  };
  ++*comm->unfinished;
  comm->unqueued.push_back({stream, {request.name, give}, {request.name, take, ready}});
  if (group_depth > 0) {
    grouped.insert(comm);
    return ncclSuccess;
  }
  comm->busy = true;
  return ncclInProgress;
}

void enqueue_calls(ncclComm& comm) {
  for (const Call& call : comm.unqueued) machine().enqueue(*call.stream, call.give);
  for (const Call& call : comm.unqueued) machine().enqueue(*call.stream, call.take);
  comm.unqueued.clear();
}

void close(ncclComm& comm) {
  if (!std::exchange(comm.closed, true)) ++comm.clique->closed;
  machine().wake();
}

void copy_out(const Bytes& bytes, void* out) { std::ranges::copy(bytes, static_cast<char*>(out)); }

}  // namespace

const char* ncclGetErrorString(ncclResult_t /*result*/) { return cudaGetErrorString(cudaErrorUnknown); }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "simulated"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const std::lock_guard lock(machine().mutex);
  static int made = 0;
  *uniqueId = {};
  fmt::format_to(std::begin(uniqueId->internal), "{}/{}", getpid(), ++made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  const std::lock_guard lock(machine().mutex);
  const auto invalid = [](const char* why) { return refuse(ncclInvalidArgument, "ncclCommInitRankConfig", why); };
  const std::string id(std::begin(commId.internal));
  if (!id.starts_with(fmt::format("{}/", getpid()))) return invalid("the id is not one that this process made");
  if (config == nullptr || config->magic != 0xcafebeef || config->blocking != 0)
    return invalid("a blocking communicator");
  static std::map<std::string, std::weak_ptr<Clique>> cliques;
  auto clique = cliques[id].lock();
  if (!clique) cliques[id] = clique = std::make_shared<Clique>(Clique{nranks});
  if (clique->size != nranks || rank < 0 || rank >= nranks) return invalid("the rank or the number of ranks is wrong");
  clique->devices.insert(current_device());
  *comm = new ncclComm{clique, rank, current_device()};
  return ncclInProgress;
}

ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  const std::lock_guard lock(machine().mutex);
  if (machine().settings.failing_call == "ncclCommInitAll") {
    machine().settings.failing_call.clear();
    return ncclSystemError;
  }
  const auto clique = std::make_shared<Clique>(Clique{.size = ndev, .one_thread = true});
  clique->devices.insert(devlist, devlist + ndev);
  if (std::ranges::adjacent_find(clique->devices) != clique->devices.end()) return ncclInvalidUsage;
  for (int rank = 0; rank < ndev; ++rank) comm[rank] = new ncclComm{clique, rank, devlist[rank], false};
  return ncclSuccess;
}

// A call reaches its stream only here, as late as the real library allows.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const std::lock_guard lock(machine().mutex);
  const auto& devices = comm->clique->devices;
  if (std::cmp_less(devices.size(), comm->clique->size)) {
    *asyncError = ncclInProgress;
  } else if (std::ranges::adjacent_find(devices) != devices.end()) {
    *asyncError = ncclInvalidUsage;  // two ranks on one GPU
  } else {
    if (std::exchange(comm->busy, false)) enqueue_calls(*comm);
    *asyncError = machine().settings.peer_lost ? ncclRemoteError : ncclSuccess;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const std::lock_guard lock(machine().mutex);
  comm->busy = true;
  close(*comm);
  return ncclInProgress;
}

// As between the processes of one host, it waits until every rank has closed its connections.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  std::unique_lock lock(machine().mutex);
  const std::unique_ptr<ncclComm> owned(comm);
  close(*comm);
  machine().wait_until(
      lock, [&] { return comm->clique->closed == comm->clique->size; }, "ncclCommDestroy waits for another rank");
  machine().drain();
  if (!comm->busy && *comm->unfinished == 0) return ncclSuccess;
  *comm->aborted = true;
  return refuse(ncclInvalidUsage, "ncclCommDestroy", "deadlock: a call has not finished");
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::lock_guard lock(machine().mutex);
  const std::unique_ptr<ncclComm> owned(comm);
  *comm->aborted = true;
  ++machine().counts.aborts;
  machine().settings.queries_held = false;
  machine().half_launched = 0;
  close(*comm);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::lock_guard lock(machine().mutex);
  if (group_depth == 0) return refuse(ncclInvalidUsage, "ncclGroupEnd", "no group is open");
  if (--group_depth > 0 || grouped.empty()) return ncclSuccess;
  const std::set<ncclComm_t> comms = std::exchange(grouped, {});
  const Clique& clique = *(*comms.begin())->clique;
  if (!clique.one_thread) {
    for (ncclComm_t comm : comms) comm->busy = true;
    return ncclInProgress;
  }
  if (!clique.meetings.empty()) return refuse(ncclInvalidUsage, "ncclGroupEnd", "deadlock: a rank's call is missing");
  ++machine().counts.grouped_by_one_thread;
  for (ncclComm_t comm : comms) enqueue_calls(*comm);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, {"ncclAllReduce", count, datatype, sendbuff, count, recvbuff, count, 0, op},
                [=](const Meeting& meeting) { reduce(datatype)(meeting, op, 0, count, recvbuff); });
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const std::size_t given = comm->rank == root ? count : 0;
  return submit(comm, stream, {"ncclBroadcast", count, datatype, sendbuff, given, recvbuff, count, 0, ncclSum, root},
                [=](const Meeting& meeting) { copy_out(meeting.given.at(root), recvbuff); });
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t taken = comm->rank == root ? count : 0;
  return submit(comm, stream, {"ncclReduce", count, datatype, sendbuff, count, recvbuff, taken, 0, op, root},
                [=](const Meeting& meeting) { reduce(datatype)(meeting, op, 0, taken, recvbuff); });
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  const std::size_t all = sendcount * comm->clique->size;
  return submit(comm, stream,
                {"ncclAllGather", sendcount, datatype, sendbuff, sendcount, recvbuff, all, sendcount * comm->rank},
                [=](const Meeting& meeting) {
                  for (const auto& [rank, bytes] : meeting.given)
                    copy_out(bytes, static_cast<char*>(recvbuff) + rank * bytes.size());
                });
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t all = recvcount * comm->clique->size;
  const std::size_t first = recvcount * comm->rank;
  return submit(comm, stream, {"ncclReduceScatter", recvcount, datatype, sendbuff, all, recvbuff, recvcount, first, op},
                [=](const Meeting& meeting) { reduce(datatype)(meeting, op, first, recvcount, recvbuff); });
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(comm, stream,
                {"ncclSend", count, datatype, sendbuff, count, nullptr, 0, 0, ncclSum, peer, {comm->rank, peer}},
                [](const Meeting&) {});
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(comm, stream,
                {"ncclRecv", count, datatype, nullptr, 0, recvbuff, count, 0, ncclSum, peer, {peer, comm->rank}},
                [=](const Meeting& meeting) { copy_out(meeting.given.at(0), recvbuff); });
}
