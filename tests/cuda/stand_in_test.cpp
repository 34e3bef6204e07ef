// Planted faults: the stand-in must report each, and stay silent on the same program put right.
#include "tests/cuda/stand_in/stand_in.h"

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>
#include <doctest/doctest.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>

namespace {

// A stream and a block of 64 floats on one device, which becomes current.
struct Gpu {
  cudaStream_t stream = nullptr;
  float* data = nullptr;

  explicit Gpu(int device) {
    void* memory = nullptr;
    REQUIRE(cudaSetDevice(device) == cudaSuccess);
    REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    REQUIRE(cudaMalloc(&memory, 64 * sizeof(float)) == cudaSuccess);
    data = static_cast<float*>(memory);
  }
  void set(float* to, float value) const {
    stand_in::launch(1, 1, stream, [=] { *to = value; });
  }
  void fetch(const float* from) const {
    stand_in::launch(1, 1, stream, [from, to = data] { *to = *from; });
  }
  void wait_for(const Gpu& other) const {
    cudaEvent_t event = nullptr;
    REQUIRE(cudaEventCreateWithFlags(&event, cudaEventDisableTiming) == cudaSuccess);
    REQUIRE(cudaEventRecord(event, other.stream) == cudaSuccess);
    REQUIRE(cudaStreamWaitEvent(stream, event) == cudaSuccess);
    REQUIRE(cudaEventDestroy(event) == cudaSuccess);
  }
  float value() const {
    float first = 0;
    REQUIRE(cudaMemcpyAsync(&first, data, sizeof first, cudaMemcpyDeviceToHost, stream) == cudaSuccess);
    return first;
  }
};

void check_fault(const char* part) {
  const std::string fault = stand_in::take_fault();
  INFO("expected '", std::string(part), "' in '", fault, "'");
  CHECK(fault.find(part) != std::string::npos);
  cudaGetLastError();
}

ncclResult_t poll(ncclComm_t comm) {
  ncclResult_t state = ncclInternalError;
  ncclCommGetAsyncError(comm, &state);
  return state;
}

struct TwoRanks {
  std::array<Gpu, 2> gpu{Gpu(0), Gpu(1)};
  std::array<ncclComm_t, 2> comm{};

  explicit TwoRanks(int second_device = 1) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    for (const int rank : {0, 1}) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      cudaSetDevice(rank);
      gpu.at(rank).set(gpu.at(rank).data, static_cast<float>(rank + 2));
      cudaSetDevice(rank * second_device);
      REQUIRE(ncclCommInitRankConfig(&comm.at(rank), 2, id, rank, &config) == ncclInProgress);
    }
    for (ncclComm_t each : comm) poll(each);
  }
  TwoRanks(const TwoRanks&) = delete;
  ~TwoRanks() {
    for (ncclComm_t each : comm) ncclCommAbort(each);
    stand_in::configure({});
  }
  ncclResult_t sum(int rank, std::size_t count = 1) {
    const Gpu& own = gpu.at(rank);
    return ncclAllReduce(own.data, own.data, count, ncclFloat32, ncclSum, comm.at(rank), own.stream);
  }
  void send(int rank) { ncclSend(gpu.at(rank).data, 1, ncclFloat32, 1 - rank, comm.at(rank), gpu.at(rank).stream); }
  void recv(int rank) { ncclRecv(gpu.at(rank).data, 1, ncclFloat32, 1 - rank, comm.at(rank), gpu.at(rank).stream); }
};

}  // namespace

TEST_CASE("a kernel given another device's pointer is reported, and the fault is sticky") {
  const Gpu zero(0);
  const Gpu one(1);
  one.fetch(zero.data);
  CHECK(cudaStreamSynchronize(one.stream) != cudaSuccess);
  CHECK(cudaSetDevice(0) != cudaSuccess);
  check_fault("of cuda:1 read memory of cuda:0");
}

TEST_CASE("a stream, an event or a handle of the wrong device is reported") {
  const Gpu zero(0);
  cublasHandle_t blas = nullptr;
  cublasCreate(&blas);
  const Gpu one(1);
  const float unit = 1;
  const auto square = [&](float* x) {
    return cublasGemmEx_64(blas, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 1, &unit, x, CUDA_R_32F, 1, x, CUDA_R_32F, 1, &unit,
                           x + 1, CUDA_R_32F, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  };

  zero.set(zero.data, 1);
  CHECK(cudaGetLastError() == cudaErrorInvalidResourceHandle);
  check_fault("the stream is not of the current device");

  cudaEvent_t event = nullptr;
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  CHECK(cudaEventRecord(event, zero.stream) == cudaErrorInvalidResourceHandle);
  check_fault("the event is not of the stream's device");

  cublasSetStream(blas, zero.stream);
  CHECK(square(zero.data) != CUBLAS_STATUS_SUCCESS);
  check_fault("the handle is not of the current device");
  cudaSetDevice(0);
  CHECK(square(one.data) != CUBLAS_STATUS_SUCCESS);
  check_fault("not inside memory of the handle's device");
  CHECK(square(zero.data) == CUBLAS_STATUS_SUCCESS);
  cublasSetStream(blas, one.stream);
  CHECK(square(zero.data) != CUBLAS_STATUS_SUCCESS);
  check_fault("the stream is not of the handle's device");
  cublasDestroy(blas);
}

TEST_CASE("a cuDNN handle of the wrong device is reported") {
  const Gpu zero(0);
  cudnnHandle_t handle = nullptr;
  cudnnTensorDescriptor_t image = nullptr;
  cudnnFilterDescriptor_t filter = nullptr;
  cudnnConvolutionDescriptor_t convolution = nullptr;
  cudnnCreate(&handle);
  cudnnSetStream(handle, zero.stream);
  cudnnCreateTensorDescriptor(&image);
  cudnnCreateFilterDescriptor(&filter);
  cudnnCreateConvolutionDescriptor(&convolution);
  cudnnSetTensor4dDescriptor(image, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 1, 1, 1);
  cudnnSetFilter4dDescriptor(filter, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, 1, 1, 1, 1);
  cudnnSetConvolution2dDescriptor(convolution, 0, 0, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
  int found = 0;
  cudnnConvolutionFwdAlgoPerf_t best;
  const auto search = [&] {
    return cudnnGetConvolutionForwardAlgorithm_v7(handle, image, filter, convolution, image, 1, &found, &best);
  };
  CHECK(search() == CUDNN_STATUS_SUCCESS);
  cudaSetDevice(1);
  CHECK(search() == CUDNN_STATUS_BAD_PARAM);
  check_fault("the handle is not of the current device");
  cudnnDestroyConvolutionDescriptor(convolution);
  cudnnDestroyFilterDescriptor(filter);
  cudnnDestroyTensorDescriptor(image);
  cudnnDestroy(handle);
}

TEST_CASE("a missing event wait is reported, though the value came out right") {
  const Gpu producer(0);
  const Gpu consumer(0);
  producer.set(producer.data, 7);
  SUBCASE("with the wait") {
    consumer.wait_for(producer);
    consumer.fetch(producer.data);
    CHECK(stand_in::take_fault().empty());
  }
  SUBCASE("without") {
    consumer.fetch(producer.data);
    check_fault("may still be writing");
  }
  SUBCASE("with a wait for earlier work only") {
    consumer.wait_for(producer);
    producer.set(producer.data, 7);
    consumer.fetch(producer.data);
    check_fault("may still be writing");
  }
  CHECK(consumer.value() == 7);
}

TEST_CASE("a peer copy that does not wait for its source is reported") {
  const Gpu source(0);
  source.set(source.data, 7);
  const Gpu target(1);
  cudaMemcpyPeerAsync(target.data, 1, source.data, 0, sizeof(float), target.stream);
  check_fault("cudaMemcpyPeerAsync on stream");
}

TEST_CASE("a block reused while another stream still needs it is reported") {
  const Gpu owner(0);
  const Gpu borrower(0);
  owner.set(owner.data, 1);
  borrower.wait_for(owner);
  borrower.fetch(owner.data);
  REQUIRE(stand_in::take_fault().empty());
  SUBCASE("after a wait") {
    owner.wait_for(borrower);
    owner.set(owner.data, 2);
    CHECK(stand_in::take_fault().empty());
  }
  SUBCASE("at once") {
    owner.set(owner.data, 2);
    check_fault("may still be reading");
  }
  SUBCASE("freed") {
    cudaFree(owner.data);
    check_fault("cudaFree of a block that a kernel may still be using");
  }
}

TEST_CASE("a kernel that strays from its block is reported") {
  const Gpu gpu(0);
  gpu.set(gpu.data + 64, 1);
  check_fault("past the end of a block of 256 bytes");
  cudaStreamSynchronize(gpu.stream);
  cudaFree(gpu.data);
  gpu.set(gpu.data, 1);
  check_fault("after cudaFree");
}

TEST_CASE("a host read of device memory ends the process") {
  const Gpu gpu(0);
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDERR_FILENO);
    std::signal(SIGSEGV, SIG_DFL);
    stand_in::take_fault();  // puts the stand-in's handler in front of that one
    _exit(*static_cast<volatile float*>(gpu.data) > 0 ? 0 : 1);
  }
  close(ends[1]);
  std::array<char, 100> said{};
  CHECK(read(ends[0], said.data(), said.size() - 1) > 0);
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WTERMSIG(status) == SIGSEGV);
  CHECK(std::string(said.data()) == "CUDA stand-in: the host touched device memory\n");
}

TEST_CASE("pinned memory is the device's until the host has waited") {
  const Gpu gpu(0);
  void* memory = nullptr;
  cudaHostAlloc(&memory, sizeof(float), cudaHostAllocPortable);
  float& pinned = *static_cast<float*>(memory) = 0;
  gpu.set(gpu.data, 7);
  cudaMemcpyAsync(&pinned, gpu.data, sizeof pinned, cudaMemcpyDeviceToHost, gpu.stream);
  CHECK(pinned == 0);
  cudaStreamSynchronize(gpu.stream);
  CHECK(pinned == 7);

  cudaMemcpyAsync(gpu.data, &pinned, sizeof pinned, cudaMemcpyHostToDevice, gpu.stream);
  pinned = 8;
  check_fault("changed a buffer before its upload had run");
}

TEST_CASE("an empty grid and the default stream are reported") {
  const Gpu gpu(0);
  stand_in::launch(0, 1, gpu.stream, [] {});
  check_fault("the grid or the block is empty");
  cudaMemsetAsync(gpu.data, 0, 1, nullptr);
  check_fault("the default stream");
}

TEST_CASE("a missing barrier gives a wrong value, and one that a thread skips is reported") {
  using stand_in::threadIdx;
  const Gpu gpu(0);
  const auto swap_ends = [&](unsigned at_barrier) {
    cudaMemsetAsync(gpu.data, 0, 64 * sizeof(float), gpu.stream);
    stand_in::launch(1, 64, gpu.stream, [=] {
      stand_in::shuffle(~0U, 0, 0);
      gpu.data[threadIdx.x] = static_cast<float>(threadIdx.x);
      if (threadIdx.x < at_barrier) stand_in::sync_block();
      if (threadIdx.x == 0) gpu.data[0] = gpu.data[63];
    });
  };
  swap_ends(64);
  CHECK(gpu.value() == 63);
  swap_ends(0);
  CHECK(gpu.value() == 0);
  swap_ends(63);
  check_fault("a barrier that not every thread reaches");
}

TEST_CASE("cuBLAS is column-major, and refuses a short leading dimension") {
  const Gpu gpu(0);
  std::array<float, 12> x{1, 2, 3, 4, 5, 6, 7, 8};  // [1 3; 2 4] and [5 7; 6 8]
  cudaMemcpyAsync(gpu.data, x.data(), sizeof x, cudaMemcpyHostToDevice, gpu.stream);
  cublasHandle_t blas = nullptr;
  cublasCreate(&blas);
  cublasSetStream(blas, gpu.stream);
  const float one = 1;
  const float zero = 0;
  const auto multiply = [&](int leading) {
    return cublasGemmEx_64(blas, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 2, &one, gpu.data, CUDA_R_32F, leading, gpu.data + 4,
                           CUDA_R_32F, 2, &zero, gpu.data + 8, CUDA_R_32F, 2, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  };
  CHECK(multiply(2) == CUBLAS_STATUS_SUCCESS);
  cudaMemcpyAsync(x.data(), gpu.data, sizeof x, cudaMemcpyDeviceToHost, gpu.stream);
  CHECK(std::array{x[8], x[9], x[10], x[11]} == std::array<float, 4>{26, 38, 30, 44});
  CHECK(multiply(1) == CUBLAS_STATUS_INVALID_VALUE);
  check_fault("a leading dimension is too small");
  cublasDestroy(blas);
}

TEST_CASE("cuBLASLt's algorithm is good only for what the heuristic was told") {
  const Gpu gpu(0), spare(0);
  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatrixLayout_t tight = nullptr, loose = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  cublasLtCreate(&handle);
  cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  cublasLtMatrixLayoutCreate(&tight, CUDA_R_32F, 2, 2, 2);
  cublasLtMatrixLayoutCreate(&loose, CUDA_R_32F, 2, 2, 3);
  cublasLtMatmulPreferenceCreate(&preference);
  const cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;
  cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue);
  const auto set_bias = [&](const float* bias) {
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, static_cast<const void*>(&bias),
                                   sizeof bias);
  };
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const auto choose = [&] {
    return cublasLtMatmulAlgoGetHeuristic(handle, operation, tight, tight, tight, tight, preference, 1, &best, &found);
  };
  const float one = 1, zero = 0;
  const auto multiply = [&](const float* a, cublasLtMatrixLayout_t layout) {
    return cublasLtMatmul(handle, operation, &one, a, layout, gpu.data, tight, &zero, spare.data, tight, spare.data,
                          tight, &best.algo, nullptr, 0, gpu.stream);
  };
  const auto check_refused = [](cublasStatus_t status, const char* why) {
    CHECK(status == CUBLAS_STATUS_INVALID_VALUE);
    check_fault(why);
  };

  check_refused(choose(), "needs a bias");
  set_bias(gpu.data);
  REQUIRE(choose() == CUBLAS_STATUS_SUCCESS);
  CHECK(multiply(gpu.data, tight) == CUBLAS_STATUS_SUCCESS);
  check_refused(multiply(gpu.data, loose), "chosen for another product");
  check_refused(multiply(gpu.data + 1, tight), "less aligned");
  set_bias(gpu.data + 1);
  check_refused(multiply(gpu.data, tight), "less aligned");
  const std::uint64_t room = 1 << 20;
  cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &room, sizeof room);
  REQUIRE(choose() == CUBLAS_STATUS_SUCCESS);
  check_refused(multiply(gpu.data, tight), "workspace is too small");

  cublasLtMatmulPreferenceDestroy(preference);
  for (cublasLtMatrixLayout_t layout : {tight, loose}) cublasLtMatrixLayoutDestroy(layout);
  cublasLtMatmulDescDestroy(operation);
  cublasLtDestroy(handle);
}

TEST_CASE("NCCL sums over ranks, once each call has been polled to its end") {
  TwoRanks ranks;
  for (const int rank : {0, 1}) CHECK(ranks.sum(rank) == ncclInProgress);
  CHECK(ranks.gpu[0].value() == 2);
  CHECK(ranks.sum(0) == ncclInvalidArgument);
  check_fault("still in progress");
  for (ncclComm_t comm : ranks.comm) CHECK(poll(comm) == ncclSuccess);
  for (const Gpu& gpu : ranks.gpu) CHECK(gpu.value() == 5);
}

TEST_CASE("NCCL calls that differ between ranks are reported") {
  TwoRanks ranks;
  ranks.sum(0, 10);
  ranks.sum(1, 12);
  check_fault("mismatch: rank 1 calls ncclAllReduce of 12 elements");
}

TEST_CASE("NCCL calls that would deadlock are reported") {
  TwoRanks ranks;
  stand_in::configure({.patience = std::chrono::milliseconds(20)});
  SUBCASE("a rank never calls") {
    ranks.sum(0);
    poll(ranks.comm[0]);
  }
  SUBCASE("both send before they receive") {
    for (const int rank : {0, 1}) {
      ranks.send(rank);
      poll(ranks.comm.at(rank));
      ranks.recv(rank);
      poll(ranks.comm.at(rank));
    }
  }
  CHECK(cudaStreamSynchronize(ranks.gpu[0].stream) != cudaSuccess);
  check_fault("deadlock");
}

TEST_CASE("a send and a receive in one NCCL group pass each other") {
  TwoRanks ranks;
  for (const int rank : {0, 1}) {
    ncclGroupStart();
    ranks.send(rank);
    ranks.recv(rank);
    CHECK(ncclGroupEnd() == ncclInProgress);
    poll(ranks.comm.at(rank));
  }
  CHECK(ranks.gpu[0].value() == 3);
  CHECK(ranks.gpu[1].value() == 2);
}

TEST_CASE("one thread that drives several NCCL ranks must call them all in one group") {
  const std::array<Gpu, 2> gpu{Gpu(0), Gpu(1)};
  const std::array devices{0, 1};
  std::array<ncclComm_t, 2> comm{};
  REQUIRE(ncclCommInitAll(comm.data(), 2, devices.data()) == ncclSuccess);
  const auto spread = [&](int rank) {
    return ncclBroadcast(gpu.at(rank).data, gpu.at(rank).data, 1, ncclFloat32, 1, comm.at(rank), gpu.at(rank).stream);
  };
  gpu[1].set(gpu[1].data, 7);
  CHECK(spread(0) != ncclSuccess);
  check_fault("outside a group");
  for (const int ranks : {2, 1}) {
    ncclGroupStart();
    for (int rank = 0; rank < ranks; ++rank) spread(rank);
    CHECK((ncclGroupEnd() == ncclSuccess) == (ranks == 2));
    if (ranks == 2) CHECK(gpu[0].value() == 7);
  }
  check_fault("a rank's call is missing");
  for (ncclComm_t each : comm) ncclCommAbort(each);
}

TEST_CASE("NCCL refuses two ranks on one GPU") {
  const TwoRanks ranks(0);
  CHECK(poll(ranks.comm[0]) == ncclInvalidUsage);
}
