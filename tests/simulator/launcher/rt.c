/* The part of CANN's runtime that triton-ascend's launcher calls.
 *
 * Read as C++ this is rt.h, and compiled as C it is libruntime.so. The signatures are inferred from
 * triton-ascend's calls, and the constants' values are made up. A "binary" is the final IR's text. */
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct { uint32_t magic, version; const void *data; uint64_t length; } rtDevBinary_t;

#ifdef __cplusplus
#include "profiling/prof_api.h" /* The profiler's structures, which the launcher fills. */
typedef int rtError_t, rtMemcpyKind_t;
typedef void *rtStream_t;
enum { RT_ERROR_NONE, RT_DEV_BINARY_MAGIC_ELF, RT_DEV_BINARY_MAGIC_ELF_AIVEC, RT_MEMORY_HOST,
       RT_MEMORY_HBM, RT_MEMCPY_HOST_TO_DEVICE, RT_MEMCPY_DEVICE_TO_HOST, MSPROF_GE_TASK_TYPE_AIV };
enum rtLimitType_t { RT_LIMIT_TYPE_LOW_POWER_TIMEOUT, RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE,
                     RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE, RT_LIMIT_TYPE_STACK_SIZE };
#define FUNCTION(head, ...) extern "C" int head;
#define DOES_NOTHING(name) extern "C" int name(...);
#else
int refuses_binaries;
/* Launches are only noted: torch_npu waits for its queue with Python's lock held. */
struct {
    const char *binary;
    void *stream;
    uint32_t blocks, is_queued, timed_out;
    float first_input;
    char arguments[256];
} launches[16];
volatile int launch_count, is_held; /* A launch waits up to two seconds while it is held. */

static void note(const char *binary, uint32_t blocks, void *arguments, uint32_t size, void *stream) {
    for (int waited = 0; is_held && waited < 200; waited++) usleep(10000);
    __typeof__(*launches) noted = {binary, stream, blocks, syscall(SYS_gettid) != getpid(), is_held};
    noted.first_input = *((float **)arguments)[3];
    memcpy(noted.arguments, arguments, size);
    launches[launch_count] = noted;
    launch_count++;
}

#define FUNCTION(head, ...) int head { __VA_ARGS__; return 0; }
#define DOES_NOTHING(name) int name() { return 0; }
#endif

FUNCTION(rtGetSocVersion(char *name, uint32_t size),
         strncpy(name, getenv("_TORCH_ASCEND_SIMULATED_SOC"), size))
FUNCTION(rtGetAiCoreCount(uint32_t *count), *count = 24)
FUNCTION(rtGetC2cCtrlAddr(uint64_t *address, uint32_t *size), *address = 0xFF75, *size = 0)
FUNCTION(rtDevBinaryRegister(const rtDevBinary_t *binary, void **handle),
         if (refuses_binaries) return 1; *handle = strndup(binary->data, binary->length))
/* The caller's stub is a word of its own, which can hold the binary. */
FUNCTION(rtFunctionRegister(void *binary, void *stub, const char *name, void *entry, int mode),
         *(void **)stub = binary)
FUNCTION(rtKernelLaunch(const void *stub, uint32_t blocks, void *arguments, uint32_t size,
                        void *unused, void *stream),
         note(stub ? *(char **)stub : "", blocks, arguments, size, stream))
DOES_NOTHING(rtSetDevice) DOES_NOTHING(rtDeviceSetLimit) DOES_NOTHING(rtMemcpy)
DOES_NOTHING(rtStreamCreate) DOES_NOTHING(rtStreamDestroy) DOES_NOTHING(rtStreamSynchronize)
DOES_NOTHING(rtMalloc) DOES_NOTHING(rtFree) DOES_NOTHING(rtMallocHost) DOES_NOTHING(rtFreeHost)
