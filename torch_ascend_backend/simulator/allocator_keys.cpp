// Lets torch_npu load beside a build of torch for CUDA.
//
// Each of the two registers the names of its allocator's settings with torch, and torch aborts the
// process at a name that it has already. So the names are set aside while torch_npu loads. A torch
// that lets two devices share a name would retire this file.
#include <string>
#include <unordered_set>

using Keys = std::unordered_set<std::string>;

namespace c10::CachingAllocator {
struct AcceleratorAllocatorConfig {
    static Keys &getMutableKeys();
};
}  // namespace c10::CachingAllocator

using c10::CachingAllocator::AcceleratorAllocatorConfig;

static Keys set_aside;

extern "C" void set_keys_aside() { set_aside.swap(AcceleratorAllocatorConfig::getMutableKeys()); }

extern "C" void restore_keys() {
    AcceleratorAllocatorConfig::getMutableKeys().insert(set_aside.begin(), set_aside.end());
}
