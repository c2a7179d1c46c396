/* The part of HCCL that torch_npu calls. Each call is complete when it returns.
 *
 * Every collective is an all-to-all: it says which part of its input goes to each rank, and where
 * each rank's part lands. For a reduction the parts land side by side in a scratch buffer, and are
 * then combined. A broadcast, say, is the all-to-all in which only the root's parts are not empty.
 *
 * Without values there is one process. Each peer is then taken to hold what this rank holds. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hccl.h"

/* What this rank has sent: for each call, what the usual ring algorithm would. */
_Atomic uint64_t sim_collective_bytes;

bool stands_for_all_ranks(void) {
    const char *mode = getenv("_TORCH_ASCEND_SIMULATED_MODE");
    return mode && !strcmp(mode, "no-values");
}

enum { MOST_FLOATS = 1 << 14, MOST_BYTES = 1 << 24 }; /* As in `no_values/values.py`. */

/* Memory that has no values must stay untouched, or it would cost the host its size. */
bool has_values(size_t size, int type) {
    if (!stands_for_all_ranks()) return true;
    size_t count = size / width_of(type);
    if (is_float(type)) return count <= MOST_FLOATS;
    return width_of(type) > 1 || count <= MOST_BYTES;
}

/* ---- Communicators ---- */

int HcclGetRootInfo(char *info) { return stands_for_all_ranks() ? HCCL_OK : create_segment(info); }

int HcclCommInitRootInfo(uint32_t ranks, const char *info, uint32_t rank, Comm **made) {
    if (!(*made = calloc(1, sizeof **made))) return HCCL_NO_MEMORY;
    **made = (Comm){.ranks = ranks, .rank = rank};
    return stands_for_all_ranks() ? HCCL_OK : join_segment(*made, info);
}

int HcclCommInitRootInfoConfig(uint32_t ranks, const char *info, uint32_t rank, void *config,
                               Comm **made) {
    return HcclCommInitRootInfo(ranks, info, rank, made);
}

int HcclCommDestroy(Comm *comm) {
    if (comm->segment) leave_segment(comm);
    free(comm);
    return HCCL_OK;
}

int HcclGetCommAsyncError(Comm *comm, int *error) { return *error = HCCL_OK; }

int HcclGetCommName(Comm *comm, char *name) {
    sprintf(name, "simulated-%p", (void *)comm);
    return HCCL_OK;
}

/* How many fields of a communicator's configuration are understood. All are ignored. */
uint32_t HcclGetCommConfigCapability(void) { return 12; }

/* ---- One collective ---- */

typedef struct {
    size_t offset, size;
} Part;

/* How a buffer is divided among the ranks. */
typedef struct {
    char *data;
    uint64_t count; /* Of the elements in each part, unless `counts` lists them. */
    const uint64_t *counts, *offsets;
    bool is_shared; /* All ranks have the same part. */
    const uint32_t *only; /* The one rank whose part is not empty. */
} Parts;

typedef struct {
    const char *name;
    int type;
    Parts sent, received;
    const int *op; /* If the parts are reduced. They then all have `received.count` elements. */
    const uint32_t *root;
    uint64_t elements_sent; /* For `sim_collective_bytes`. */
} Collective;

static Part part_of(const Parts *parts, uint32_t rank, int type) {
    size_t width = width_of(type);
    if (parts->only && *parts->only != rank) return (Part){0, 0};
    if (parts->counts) return (Part){parts->offsets[rank] * width, parts->counts[rank] * width};
    size_t size = parts->count * width;
    return (Part){parts->is_shared || parts->only ? 0 : rank * size, size};
}

static size_t total_size(const Parts *parts, const Comm *comm, int type) {
    if (parts->is_shared) return parts->count * width_of(type);
    size_t size = 0;
    for (uint32_t rank = 0; rank < comm->ranks; rank++) size += part_of(parts, rank, type).size;
    return size;
}

static void describe(const Collective *call, char *text) {
    static const char *const OPS[] = {", sum", ", product", ", max", ", min"};
    char root[32] = "";
    if (call->root) snprintf(root, sizeof root, ", root %u", *call->root);
    const char *op = call->op && *call->op <= MINIMUM ? OPS[*call->op] : "";
    snprintf(text, CALL_BYTES, "%s(%s%s%s)", call->name, name_of(call->type), op, root);
}

static int all_to_all(Comm *comm, const Collective *call, const Parts *received) {
    Message messages[2 * comm->ranks];
    memset(messages, 0, sizeof messages);
    for (uint32_t index = 0; index < 2 * comm->ranks; index++) {
        Message *message = &messages[index];
        message->is_send = index < comm->ranks;
        message->peer = index % comm->ranks;
        const Parts *parts = message->is_send ? &call->sent : received;
        Part part = part_of(parts, message->peer, call->type);
        message->data = parts->data + part.offset;
        message->envelope.size = part.size;
        describe(call, message->envelope.call);
    }
    return exchange(comm, messages, 2 * comm->ranks);
}

static int run_together(Comm *comm, const Collective *call) {
    if (!call->op) return all_to_all(comm, call, &call->received);
    size_t size = call->received.count * width_of(call->type);
    Parts scratch = {malloc(comm->ranks * size + 1), call->received.count};
    if (!scratch.data) return HCCL_NO_MEMORY;
    int failure = all_to_all(comm, call, &scratch);
    char *to = call->received.data;
    if (!failure) reduce_arrays(to, scratch.data, size, comm->ranks, size, call->type, *call->op);
    free(scratch.data);
    return failure;
}

/* Every peer sends what this rank sends to itself. What that does not cover is zero. */
static void run_alone(const Comm *comm, const Collective *call) {
    if (!has_values(total_size(&call->received, comm, call->type), call->type)) return;
    Part source = part_of(&call->sent, comm->rank, call->type);
    const char *from = call->sent.data + source.offset;
    if (!has_values(total_size(&call->sent, comm, call->type), call->type)) source.size = 0;
    if (call->op && source.size) {
        reduce_arrays(call->received.data, from, 0, comm->ranks, source.size, call->type, *call->op);
        return;
    }
    for (uint32_t rank = 0; rank < comm->ranks; rank++) {
        Part part = part_of(&call->received, rank, call->type);
        size_t copied = part.size < source.size ? part.size : source.size;
        memmove(call->received.data + part.offset, from, copied);
        memset(call->received.data + part.offset + copied, 0, part.size - copied);
    }
}

int refuse_capture(void) {
    return sim_fail(HCCL_BAD_CALL, "The simulator cannot capture a collective in a graph.");
}

static int run(Comm *comm, void *stream, Collective call) {
    if (sim_is_captured(stream)) return refuse_capture();
    if (call.op && (call.type >= INT128 || *call.op > MINIMUM))
        return sim_fail(HCCL_BAD_CALL, "The simulator does not implement this reduction.");
    sim_collective_bytes += call.elements_sent * width_of(call.type);
    if (comm->segment) return run_together(comm, &call);
    run_alone(comm, &call);
    return HCCL_OK;
}

/* ---- The collectives ---- */

static Parts shared(void *data, uint64_t count) { return (Parts){data, count, .is_shared = true}; }
static Parts equal(void *data, uint64_t count) { return (Parts){data, count}; }

static Parts listed(void *data, const uint64_t *counts, const uint64_t *offsets) {
    return (Parts){data, .counts = counts, .offsets = offsets};
}

static uint64_t sum_of_others(const uint64_t *counts, const Comm *comm) {
    uint64_t total = 0;
    for (uint32_t rank = 0; rank < comm->ranks; rank++) total += counts[rank];
    return total - counts[comm->rank];
}

int HcclAllReduce(void *from, void *to, uint64_t count, int type, int op, Comm *comm, void *stream) {
    Collective call = {"all_reduce", type, shared(from, count), shared(to, count), &op};
    call.elements_sent = 2 * count * (comm->ranks - 1) / comm->ranks;
    return run(comm, stream, call);
}

int HcclReduce(void *from, void *to, uint64_t count, int type, int op, uint32_t root, Comm *comm,
               void *stream) {
    bool is_root = comm->rank == root;
    Parts sent = {from, count, .only = &root};
    Collective call = {"reduce", type, sent, shared(to, is_root ? count : 0), &op, &root};
    call.elements_sent = is_root ? 0 : count;
    return run(comm, stream, call);
}

int HcclReduceScatter(void *from, void *to, uint64_t count, int type, int op, Comm *comm,
                      void *stream) {
    Collective call = {"reduce_scatter", type, equal(from, count), shared(to, count), &op};
    call.elements_sent = count * (comm->ranks - 1);
    return run(comm, stream, call);
}

int HcclReduceScatterV(void *from, const uint64_t *counts, const uint64_t *offsets, void *to,
                       uint64_t count, int type, int op, Comm *comm, void *stream) {
    Collective call = {"reduce_scatter", type, listed(from, counts, offsets), shared(to, count), &op};
    call.elements_sent = sum_of_others(counts, comm);
    return run(comm, stream, call);
}

int HcclAllGather(void *from, void *to, uint64_t count, int type, Comm *comm, void *stream) {
    Collective call = {"all_gather", type, shared(from, count), equal(to, count)};
    call.elements_sent = count * (comm->ranks - 1);
    return run(comm, stream, call);
}

int HcclAllGatherV(void *from, uint64_t count, void *to, const uint64_t *counts,
                   const uint64_t *offsets, int type, Comm *comm, void *stream) {
    Collective call = {"all_gather", type, shared(from, count), listed(to, counts, offsets)};
    call.elements_sent = count * (comm->ranks - 1);
    return run(comm, stream, call);
}

int HcclBroadcast(void *data, uint64_t count, int type, uint32_t root, Comm *comm, void *stream) {
    bool is_root = comm->rank == root;
    /* A rank that stands for the root too already holds what it would receive. */
    Parts sent = shared(data, is_root || !comm->segment ? count : 0);
    Collective call = {"broadcast", type, sent, {data, count, .only = &root}, .root = &root};
    call.elements_sent = is_root && comm->ranks > 1 ? count : 0;
    return run(comm, stream, call);
}

int HcclScatter(void *from, void *to, uint64_t count, int type, uint32_t root, Comm *comm,
                void *stream) {
    uint64_t share = comm->rank == root ? count : 0;
    Collective call = {"scatter", type, equal(from, share), {to, count, .only = &root}, .root = &root};
    call.elements_sent = share * (comm->ranks - 1);
    return run(comm, stream, call);
}

int HcclAlltoAll(void *from, uint64_t sent_count, int type, void *to, uint64_t received_count,
                 int received_type, Comm *comm, void *stream) {
    Collective call = {"all_to_all", type, equal(from, sent_count), equal(to, received_count)};
    call.elements_sent = sent_count * (comm->ranks - 1);
    return run(comm, stream, call);
}

int HcclAlltoAllV(void *from, const uint64_t *sent_counts, const uint64_t *sent_offsets, int type,
                  void *to, const uint64_t *received_counts, const uint64_t *received_offsets,
                  int received_type, Comm *comm, void *stream) {
    Parts sent = listed(from, sent_counts, sent_offsets);
    Collective call = {"all_to_all", type, sent, listed(to, received_counts, received_offsets)};
    call.elements_sent = sum_of_others(sent_counts, comm);
    return run(comm, stream, call);
}
