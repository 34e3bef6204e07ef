// A profiler's side of NVTX: with NVTX_INJECTION64_PATH naming this library, it is told of every range.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <utility>

#include "tests/cuda/stand_in/machine.h"

namespace {

int push(const char* name) {
  const std::lock_guard lock(stand_in::machine().mutex);
  stand_in::machine().ranges += std::string("<") + name;
  return 0;
}

int pop() {
  const std::lock_guard lock(stand_in::machine().mutex);
  stand_in::machine().ranges += '>';
  return 0;
}

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  NvtxFunctionTable functions = nullptr;
  unsigned count = 0;
  static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &count);
  *functions[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *functions[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}

std::string stand_in::take_ranges() {
  const std::lock_guard lock(machine().mutex);
  return std::exchange(machine().ranges, {});
}
