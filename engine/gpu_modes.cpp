// The settings live in the core, so that changing one does not open the plug-in.
#include "engine/gpu_modes.h"

#include <atomic>

namespace shoal {
namespace {

std::atomic<bool> tf32 = false;
std::atomic<bool> deterministic = false;

}  // namespace

void set_tf32(bool on) { tf32 = on; }
bool get_tf32() { return tf32; }
void set_deterministic(bool on) { deterministic = on; }
bool get_deterministic() { return deterministic; }

}  // namespace shoal
