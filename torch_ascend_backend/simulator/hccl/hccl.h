/* What the parts of the stand-in for HCCL share. The numbers in the enums are HCCL's own. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { HCCL_OK = 0, HCCL_BAD_CALL = 1, HCCL_NO_MEMORY = 3, HCCL_SYSTEM = 8, HCCL_TIMEOUT = 9 };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM };
enum { INT8, INT16, INT32, FP16, FP32, INT64, UINT64, UINT8, UINT16, UINT32, FP64, BF16, INT128 };
enum { CALL_BYTES = 128, PATH_BYTES = 4096 };

/* ---- stand_in.c ---- */

/* Keeps the text for torch_npu to put in its exception, and returns the code. */
int sim_fail(int code, const char *text);
bool sim_is_rehearsing(void);
bool sim_is_captured(const void *stream);

/* ---- Read by `timeline.py` ---- */

extern _Atomic uint64_t sim_collective_bytes;

#pragma GCC visibility push(hidden)

/* ---- channels.c ---- */

/* The memory that the ranks of one communicator share. */
typedef struct Segment Segment;

/* A communicator, as one of its ranks sees it. With no segment, this rank stands for all. */
typedef struct Comm {
    uint32_t ranks, rank;
    Segment *segment;
    int file; /* The descriptor of the segment. */
    struct Comm *next; /* In the list of this process's communicators. */
} Comm;

/* Precedes each message. The sender's must equal the one that the receiver expects. */
typedef struct {
    char call[CALL_BYTES];
    uint64_t size;
} Envelope;

typedef struct {
    bool is_send;
    uint32_t peer;
    char *data;
    Envelope envelope; /* What is sent, or expected. */
    Envelope received;
    size_t progress; /* Through the envelope, then the data. */
} Message;

int create_segment(char *path);
int join_segment(Comm *comm, const char *path);
void leave_segment(Comm *comm);
int exchange(Comm *comm, Message *messages, size_t count);

/* ---- numbers.c ---- */

size_t width_of(int type);
const char *name_of(int type);
bool is_float(int type);
/* Reduces `ranks` arrays of `size` bytes that lie `stride` bytes apart. They may include `to`. */
void reduce_arrays(char *to, const char *from, size_t stride, uint32_t ranks, size_t size,
                   int type, int op);

/* ---- collectives.c ---- */

int refuse_capture(void);
bool stands_for_all_ranks(void);
bool has_values(size_t size, int type);

#pragma GCC visibility pop
