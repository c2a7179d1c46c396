/* The one kernel that the stand-in computes itself.
 *
 * To gather into a list, ProcessGroupHCCL pads each flat tensor with zeros to a multiple of 512
 * bytes. It calls that kernel directly and not through the dispatcher, so no reference fills it. */
#include <string.h>

#include "hccl.h"

int sim_launch(const char *name);

typedef struct {
    char *data;
    size_t size; /* Of the last axis, in bytes. */
    int type;
} Row;

/* torch_npu describes a kernel's operands just before it asks for the workspace. */
static _Thread_local Row described[2];
static _Thread_local unsigned descriptions;
static _Thread_local Row unpadded, padded;

/* HCCL's type for one of ACL's, or at least one of the same width. */
static int hccl_type(int acl_type) {
    switch (acl_type) {
        case 0: return FP32;
        case 1: return FP16;
        case 3: case 8: return INT32;
        case 6: case 7: return INT16;
        case 9: case 10: return INT64;
        case 11: case 16: return FP64;
        case 27: return BF16;
        default: return UINT8;
    }
}

Row *aclCreateTensor(const int64_t *sizes, uint64_t rank, int acl_type, const int64_t *strides,
                     int64_t offset, int format, const int64_t *stored_sizes, uint64_t stored_rank,
                     char *data) {
    int type = hccl_type(acl_type);
    Row *row = &described[descriptions++ % 2];
    int64_t length = rank ? sizes[rank - 1] : 1;
    *row = (Row){data + offset * width_of(type), length * width_of(type), type};
    return row;
}

int aclnnConstantPadNdGetWorkspaceSize(const Row *from, void *pads, void *value, const Row *to) {
    unpadded = *from;
    padded = *to;
    return HCCL_OK;
}

int aclnnConstantPadNd(void) {
    if (sim_is_rehearsing()) return sim_launch("aclnnConstantPadNd");
    if (has_values(padded.size, padded.type)) {
        memset(padded.data, 0, padded.size);
        memcpy(padded.data, unpadded.data, unpadded.size);
    }
    return HCCL_OK;
}
