/* The part of CANN's runtime that torch_npu calls, over host memory.
 *
 * Everything completes at once, and kernels only log their names: Python supplies the values.
 * Nothing here calls back into Python, because torch_npu holds its own locks around these calls.
 * Parameters that are not needed are left off the end of a signature. */
#define _DEFAULT_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OK = 0, NO_DEVICE = 107001, NO_CONTEXT = 107002, UNJOINED = 107025, CAPTURING = 107027 };
enum { UNSUPPORTED = 200006, FEATURE_MISSING = 207000, OUT_OF_MEMORY = 207001 };
enum { MOST_DEVICES = 16, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3, LOG_BYTES = 1 << 18 };
enum { HEADER_BYTES = 4096 };

typedef struct { int id; _Atomic size_t used; } Context;
typedef struct { Context *owner; size_t size; } Header;
/* `waits` counts the captured events that a stream has waited for. */
typedef struct { intptr_t capture; long waits; int is_forked; } Stream;
typedef struct { double recorded_us; intptr_t capture; Stream *stream; long waits; } Event;

static Context contexts[MOST_DEVICES];
static intptr_t captures_begun, open_capture;
static Stream *capture_origin;
static int forked_streams;
static _Thread_local Context *context;
static _Thread_local char message[512];
static _Thread_local char launch_log[LOG_BYTES];
static _Thread_local size_t log_length;
static _Thread_local int rehearsing, reading_zeros, skipping_copies;
static _Thread_local const int64_t *mask_shapes;
static _Thread_local size_t mask_count, masks_asked;

static int fail(int code, const char *format, const char *detail) {
    snprintf(message, sizeof message, format, detail);
    return code;
}

static int is_captured(const Stream *stream) {
    return stream && open_capture && stream->capture == open_capture;
}

/* ---- Called by the simulator ---- */

double sim_clock_us;

/* While rehearsing, torch_npu's operator runs for its checks and launches, not for its values. */
void sim_rehearse(int on) { rehearsing = on; }

/* For operators that read a launch's result to size their output, which is resized afterwards. */
void sim_read_zeros(int on) { reading_zeros = on; }

/* For operators on tensors that have no values, whose memory must stay untouched. */
void sim_skip_copies(int on) { skipping_copies = on; }

/* For indexing: the rank and the number of true cells of each boolean mask, in order. */
void sim_expect_masks(const int64_t *shapes, size_t count) {
    mask_shapes = shapes;
    mask_count = count;
    masks_asked = 0;
}

/* This thread's launches since the last call, separated by spaces. */
const char *sim_take_launches(void) {
    launch_log[log_length] = '\0';
    log_length = 0;
    return launch_log;
}

/* A launch outside a rehearsal would leave its outputs unwritten, so it fails. */
int sim_launch(const char *name) {
    size_t length = strlen(name);
    if (!rehearsing)
        return fail(UNSUPPORTED, "The simulator has no reference for %s.", name);
    if (log_length + length + 2 > LOG_BYTES)
        return fail(UNSUPPORTED, "The simulator's log of one operator overflowed at %s.", name);
    log_length += sprintf(launch_log + log_length, "%s ", name);
    return OK;
}

int sim_unsupported(const char *name) {
    return fail(UNSUPPORTED, "The simulator does not implement %s.", name);
}

/* ---- Called by the stand-in for HCCL ---- */

int sim_fail(int code, const char *text) { return fail(code, "%s", text); }
_Bool sim_is_rehearsing(void) { return rehearsing; }
_Bool sim_is_captured(const void *stream) { return is_captured(stream); }

/* ---- Devices ---- */

const char *aclGetRecentErrMsg(void) {
    static _Thread_local char taken[sizeof message];
    strcpy(taken, message);
    message[0] = '\0';
    return taken;
}

const char *aclrtGetSocName(void) {
    const char *name = getenv("_TORCH_ASCEND_SIMULATED_SOC");
    return name ? name : "Ascend910B2";
}

int aclsysGetVersionStr(const char *package, char *version) {
    strcpy(version, "8.5.0");
    return OK;
}

/* The structure that this fills begins with the text. */
int aclsysGetCANNVersion(int package, char *version) { return aclsysGetVersionStr("", version); }

/* ASCEND_RT_VISIBLE_DEVICES lists devices in rising order, and counts up to its first mistake. */
static int visible_devices(void) {
    const char *given = getenv("_TORCH_ASCEND_SIMULATED_DEVICES");
    int installed = given ? atoi(given) : 1;
    if (installed > MOST_DEVICES) installed = MOST_DEVICES; /* The rest are on other machines. */
    char *list = getenv("ASCEND_RT_VISIBLE_DEVICES");
    if (!list) return installed;
    int count = 0;
    for (long previous = -1; *list >= '0' && *list <= '9'; list += *list == ',') {
        long id = strtol(list, &list, 10);
        if (id <= previous || id >= installed) break;
        previous = id;
        count++;
    }
    return count;
}

int aclrtGetDeviceCount(uint32_t *count) { *count = visible_devices(); return OK; }

int aclrtSetDevice(int id) {
    if (id < 0 || id >= visible_devices())
        return fail(NO_DEVICE, "%s", "No such device: see --devices and ASCEND_RT_VISIBLE_DEVICES.");
    context = &contexts[id];
    context->id = id;
    return OK;
}

int aclrtGetDevice(int *id) {
    if (!context) return NO_CONTEXT;
    *id = context->id;
    return OK;
}

int aclrtGetCurrentContext(Context **current) { *current = context; return context ? OK : NO_CONTEXT; }
int aclrtSetCurrentContext(Context *current) { context = current; return OK; }
int aclrtDeviceCanAccessPeer(int *can) { *can = 1; return OK; }
int aclrtGetSysParamOpt(int option, int64_t *value) { *value = 0; return OK; }
size_t aclGetCompileoptSize(void) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *value, size_t size) { snprintf(value, size, "disable"); return OK; }

int aclGetDeviceCapability(uint32_t device, int kind, int64_t *value) {
    enum { CUBE_CORES, VECTOR_CORES };
    const char *given = getenv("_TORCH_ASCEND_SIMULATED_CORES");
    int64_t cores = given ? atoi(given) : 48;
    *value = kind == CUBE_CORES ? cores / 2 : kind == VECTOR_CORES ? cores : 0;
    return OK;
}

/* ---- Memory ---- */

static size_t device_bytes(void) {
    const char *given = getenv("_TORCH_ASCEND_SIMULATED_MEMORY");
    return given ? strtoull(given, NULL, 10) : (size_t)64 << 30;
}

static Context *current_device(void) { return context ? context : contexts; }

int aclrtGetMemInfo(int kind, size_t *available, size_t *total) {
    *total = device_bytes();
    *available = *total - current_device()->used;
    return OK;
}

/* Not reserved, so that the host pays only for the pages that are written. */
int aclrtMalloc(void **block, size_t size) {
    Context *device = current_device();
    if (size > device_bytes() - device->used) return OUT_OF_MEMORY;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    Header *header = mmap(NULL, HEADER_BYTES + size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (header == MAP_FAILED) return OUT_OF_MEMORY;
    *header = (Header){device, size};
    device->used += size;
    *block = (char *)header + HEADER_BYTES;
    return OK;
}

int aclrtFree(void *block) {
    if (!block) return OK;
    Header *header = (Header *)((char *)block - HEADER_BYTES);
    header->owner->used -= header->size;
    munmap(header, HEADER_BYTES + header->size + 1);
    return OK;
}

int aclrtMallocAlign32(void **block, size_t size) { return aclrtMalloc(block, size); }
int aclrtMallocHost(void **block, size_t size) { return posix_memalign(block, 512, size + 1) ? OUT_OF_MEMORY : OK; }
int aclrtFreeHost(void *block) { free(block); return OK; }

/* torch_npu answers this code by turning expandable segments off. */
int aclrtReserveMemAddress(void) { return FEATURE_MISSING; }

/* Logged as "-": not a launch, but the operator's values must now come from its reference. */
static int leave_to_reference(void) { return sim_launch("-"); }

/* A rehearsal's device data is meaningless, and must not land in an operand updated in place. */
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int kind) {
    if (rehearsing && kind == DEVICE_TO_DEVICE) return leave_to_reference();
    if (reading_zeros && kind == DEVICE_TO_HOST) memset(to, 0, size);
    else if (rehearsing && skipping_copies) return leave_to_reference();
    else memmove(to, from, size);
    return OK;
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int kind, Stream *on) {
    if (!is_captured(on)) return aclrtMemcpy(to, room, from, size, kind);
    return rehearsing ? leave_to_reference() : sim_unsupported("capturing a raw copy");
}

int aclrtMemset(void *to, size_t room, int value, size_t size) {
    if (rehearsing) return leave_to_reference();
    memset(to, value, size);
    return OK;
}

/* ---- Streams and events ---- */

int aclrtCreateStream(Stream **made) { return (*made = calloc(1, sizeof **made)) ? OK : OUT_OF_MEMORY; }
int aclrtCreateStreamWithConfig(Stream **made) { return aclrtCreateStream(made); }
int aclrtStreamQuery(Stream *stream, int *status) { *status = 0; /* complete */ return OK; }

int aclrtSynchronizeStream(Stream *stream) {
    return is_captured(stream) ? fail(CAPTURING, "%s", "Cannot wait for a stream being captured.") : OK;
}

int aclrtSynchronizeStreamWithTimeout(Stream *stream) { return aclrtSynchronizeStream(stream); }

int aclrtSynchronizeDevice(void) {
    return open_capture ? fail(CAPTURING, "%s", "Cannot wait for the device during a capture.") : OK;
}

int aclrtSynchronizeDeviceWithTimeout(void) { return aclrtSynchronizeDevice(); }
int aclrtCreateEventWithFlag(Event **made) { return (*made = calloc(1, sizeof **made)) ? OK : OUT_OF_MEMORY; }
int aclrtCreateEventExWithFlag(Event **made) { return aclrtCreateEventWithFlag(made); }
int aclrtDestroyEvent(Event *event) { free(event); return OK; }
int aclrtQueryEventStatus(Event *event, int *status) { *status = 1; /* complete */ return OK; }

int aclrtRecordEvent(Event *event, Stream *on) {
    *event = (Event){sim_clock_us, is_captured(on) ? open_capture : 0, on, on ? on->waits : 0};
    return OK;
}

static void set_forked(Stream *stream, int is_forked) {
    if (stream == capture_origin) return;
    forked_streams += is_forked - stream->is_forked;
    stream->is_forked = is_forked;
}

/* A stream forks from a capture by waiting for one of its events. It must be joined before the
 * capture ends: another stream must wait for an event that it recorded after its own last wait. */
int aclrtStreamWaitEvent(Stream *stream, Event *event) {
    if (!stream || !event->capture || event->capture != open_capture) return OK;
    if (!is_captured(stream)) stream->is_forked = 0;
    stream->capture = open_capture;
    if (event->waits == event->stream->waits) set_forked(event->stream, 0);
    stream->waits++;
    set_forked(stream, 1);
    return OK;
}

int aclrtEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    *milliseconds = (float)((end->recorded_us - start->recorded_us) / 1000);
    return OK;
}

/* ---- Graph capture: only its state is here; Python keeps the captured work ---- */

int aclmdlRICaptureBegin(Stream *stream) {
    if (open_capture) return sim_unsupported("two captures at once");
    stream->capture = open_capture = ++captures_begun;
    capture_origin = stream;
    forked_streams = 0;
    return OK;
}

int aclmdlRICaptureGetInfo(Stream *stream, int *active, intptr_t *graph) {
    *active = is_captured(stream);
    if (graph) *graph = *active ? open_capture : 0;
    return OK;
}

int aclmdlRICaptureEnd(Stream *stream, intptr_t *graph) {
    *graph = open_capture;
    open_capture = 0;
    return forked_streams ? fail(UNJOINED, "%s", "A stream of the capture was not joined.") : OK;
}

int aclmdlRIGetId(intptr_t graph, uint32_t *id) { *id = (uint32_t)graph; return OK; }

/* ---- Operators ---- */

int aclopCompileAndExecute(const char *name) { return sim_launch(name); }
int aclopCompileAndExecuteV2(const char *name) { return sim_launch(name); }

/* Asked after a launch whose output size depends on data. Unless it is a mask's, the answer is
 * "empty", and the simulator resizes the output afterwards. */
int aclGetViewShape(const void *tensor, int64_t **extents, uint64_t *rank) {
    *rank = mask_count ? 2 : 1;
    if (!(*extents = calloc(2, sizeof **extents))) return OUT_OF_MEMORY;
    if (mask_count) memcpy(*extents, mask_shapes + 2 * (masks_asked++ % mask_count), 2 * sizeof **extents);
    return OK;
}
