/* HCCL's calls from one rank to another. Without values, what is received is zeros. */
#include <stdio.h>
#include <string.h>

#include "hccl.h"

enum { MOST_GROUPED = 256 };

typedef struct {
    int is_receive;
    void *data;
    uint64_t count;
    int type;
    uint32_t peer;
} Transfer; /* HcclSendRecvItem */

/* Between HcclGroupStart and HcclGroupEnd transfers are held back, and then made side by side. */
static _Thread_local int open_groups;
static _Thread_local size_t grouped_count;
static _Thread_local Transfer grouped[MOST_GROUPED];
static _Thread_local Comm *grouped_comms[MOST_GROUPED];

static int transfer_all(Comm *comm, const Transfer *transfers, size_t count) {
    Message messages[count + 1];
    memset(messages, 0, sizeof messages);
    for (size_t index = 0; index < count; index++) {
        Transfer transfer = transfers[index];
        if (transfer.peer >= comm->ranks) return sim_fail(HCCL_BAD_CALL, "There is no such rank.");
        size_t size = transfer.count * width_of(transfer.type);
        Message *message = &messages[index];
        message->is_send = !transfer.is_receive;
        message->peer = transfer.peer;
        message->data = transfer.data;
        message->envelope.size = size;
        snprintf(message->envelope.call, CALL_BYTES, "send or recv(%s)", name_of(transfer.type));
        if (message->is_send) sim_collective_bytes += size;
        else if (!comm->segment && has_values(size, transfer.type)) memset(transfer.data, 0, size);
    }
    return comm->segment ? exchange(comm, messages, count) : HCCL_OK;
}

int HcclBatchSendRecv(const Transfer *transfers, uint32_t count, Comm *comm, void *stream) {
    if (sim_is_captured(stream)) return refuse_capture();
    if (!open_groups) return transfer_all(comm, transfers, count);
    if (grouped_count + count > MOST_GROUPED)
        return sim_fail(HCCL_BAD_CALL, "The simulator takes at most 256 transfers in a group.");
    for (uint32_t index = 0; index < count; index++) {
        grouped[grouped_count] = transfers[index];
        grouped_comms[grouped_count++] = comm;
    }
    return HCCL_OK;
}

int HcclSend(void *from, uint64_t count, int type, uint32_t peer, Comm *comm, void *stream) {
    return HcclBatchSendRecv(&(Transfer){false, from, count, type, peer}, 1, comm, stream);
}

int HcclRecv(void *to, uint64_t count, int type, uint32_t peer, Comm *comm, void *stream) {
    return HcclBatchSendRecv(&(Transfer){true, to, count, type, peer}, 1, comm, stream);
}

int HcclGroupStart(void) {
    open_groups++;
    return HCCL_OK;
}

int HcclGroupEnd(void) {
    if (--open_groups) return HCCL_OK;
    int failure = HCCL_OK;
    for (size_t first = 0, end = 0; first < grouped_count && !failure; first = end) {
        while (end < grouped_count && grouped_comms[end] == grouped_comms[first]) end++;
        failure = transfer_all(grouped_comms[first], grouped + first, end - first);
    }
    grouped_count = 0;
    return failure;
}
