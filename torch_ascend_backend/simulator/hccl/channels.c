/* Carries messages between the ranks of a communicator, through a file that they all map.
 *
 * That segment holds each rank's state, and a ring buffer for each ordered pair of ranks.
 * `exchange` advances all its messages in turn, so that ranks which send to each other first do not
 * block. Where real ranks would hang or mix their data, these get an error: when the envelopes
 * differ, when a peer has exited, and when ranks wait for each other in different communicators. */
#define _DEFAULT_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "hccl.h"

enum { MOST_RANKS = 64, RING_BYTES = 1 << 20, TEXT_BYTES = 400 };
enum { DEFAULT_TIMEOUT_SECONDS = 600, LONGEST_PAUSE_US = 2000 };

typedef struct {
    _Atomic pid_t process; /* 0 until the rank has joined. */
    /* What the process waits for, in this segment or another. */
    _Atomic pid_t waits_for;
    _Atomic double last_progress, last_attempt; /* When it last moved a byte, and last tried to. */
} RankState;

typedef struct {
    _Atomic uint64_t written, read;
    char bytes[RING_BYTES];
} Ring;

struct Segment {
    _Atomic uint32_t joined;
    _Atomic int failure; /* Once set, the rings are out of step for good. */
    char reason[TEXT_BYTES];
    RankState states[MOST_RANKS];
    Ring rings[];
};

static Comm *open_comms;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* ---- Segments ---- */

static size_t segment_bytes(const Comm *comm) {
    return sizeof(Segment) + sizeof(Ring) * comm->ranks * comm->ranks;
}

static int fail_on_file(const char *path) {
    char text[TEXT_BYTES];
    snprintf(text, sizeof text, "The simulated ranks cannot share %s: %s.", path, strerror(errno));
    return sim_fail(HCCL_SYSTEM, text);
}

/* Each rank locks one byte of the file, which the system unlocks however the process ends. */
static struct flock byte_of(uint32_t rank) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

int create_segment(char *path) {
    const char *folder = getenv("TMPDIR");
    snprintf(path, PATH_BYTES, "%s/simulated-hccl-XXXXXX", folder && *folder ? folder : "/tmp");
    int file = mkstemp(path);
    if (file < 0) return fail_on_file(path);
    close(file);
    return HCCL_OK;
}

int join_segment(Comm *comm, const char *path) {
    if (comm->ranks > MOST_RANKS)
        return sim_fail(HCCL_BAD_CALL, "The simulator runs over 64 ranks only with --no-values.");
    struct flock byte = byte_of(comm->rank);
    size_t size = segment_bytes(comm);
    comm->file = open(path, O_RDWR | O_CLOEXEC);
    if (comm->file < 0 || ftruncate(comm->file, size) || fcntl(comm->file, F_SETLK, &byte))
        return fail_on_file(path);
    Segment *segment = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, comm->file, 0);
    if (segment == MAP_FAILED) return fail_on_file(path);

    comm->segment = segment;
    segment->states[comm->rank].process = getpid();
    if (++segment->joined == comm->ranks) unlink(path); /* The last to join removes the name. */
    pthread_mutex_lock(&lock);
    comm->next = open_comms;
    open_comms = comm;
    pthread_mutex_unlock(&lock);
    return HCCL_OK;
}

void leave_segment(Comm *comm) {
    pthread_mutex_lock(&lock);
    Comm **link = &open_comms;
    while (*link != comm) link = &(*link)->next;
    *link = comm->next;
    pthread_mutex_unlock(&lock);
    munmap(comm->segment, segment_bytes(comm));
    close(comm->file);
}

/* Tells the other ranks too, since they may be waiting for this one. */
static int break_segment(Segment *segment, int code, const char *reason) {
    if (!segment->failure) {
        snprintf(segment->reason, sizeof segment->reason, "%s", reason);
        segment->failure = code;
    }
    return sim_fail(code, reason);
}

/* ---- Waits that can never end ---- */

static bool has_left(const Comm *comm, uint32_t rank) {
    struct flock byte = byte_of(rank);
    bool has_joined = rank != comm->rank && comm->segment->states[rank].process;
    return has_joined && !fcntl(comm->file, F_GETLK, &byte) && byte.l_type == F_UNLCK;
}

static void announce_wait(pid_t waits_for, double last_progress, double last_attempt) {
    pthread_mutex_lock(&lock);
    for (Comm *comm = open_comms; comm; comm = comm->next) {
        RankState *state = &comm->segment->states[comm->rank];
        state->last_progress = last_progress;
        state->waits_for = waits_for;
        state->last_attempt = last_attempt;
    }
    pthread_mutex_unlock(&lock);
}

static const RankState *find_state(pid_t process) {
    for (Comm *comm = open_comms; comm && process; comm = comm->next)
        for (uint32_t rank = 0; rank < comm->ranks; rank++)
            if (comm->segment->states[rank].process == process)
                return &comm->segment->states[rank];
    return NULL;
}

/* Whether the waits lead back here, and each rank on the way has tried in vain since any of them
 * last moved. A rank that is merely slow has not tried. */
static bool is_deadlocked(void) {
    double latest_progress = 0, earliest_attempt = now();
    pid_t process = getpid();
    bool is_cycle = false;
    pthread_mutex_lock(&lock);
    for (int hops = 0; hops < MOST_RANKS && !is_cycle; hops++) {
        const RankState *state = find_state(process);
        if (!state) break;
        double attempt = state->last_attempt;
        process = state->waits_for;
        double progress = state->last_progress;
        if (attempt < earliest_attempt) earliest_attempt = attempt;
        if (progress > latest_progress) latest_progress = progress;
        is_cycle = process == getpid();
    }
    pthread_mutex_unlock(&lock);
    return is_cycle && earliest_attempt > latest_progress + 1;
}

static double timeout_seconds(void) {
    const char *given = getenv("HCCL_EXEC_TIMEOUT");
    return given && atof(given) > 0 ? atof(given) : DEFAULT_TIMEOUT_SECONDS;
}

static int fail_waiting(Comm *comm, const Message *message, int code, const char *why) {
    char text[TEXT_BYTES];
    snprintf(text, sizeof text, "The ranks disagree: rank %u waits in %s, but rank %u %s.",
             comm->rank, message->envelope.call, message->peer, why);
    return break_segment(comm->segment, code, text);
}

/* The others are waiting in other segments, so all of this rank's are broken. */
static int fail_deadlock(Comm *comm, const Message *message) {
    int code = fail_waiting(comm, message, HCCL_BAD_CALL, "is waiting in another call");
    pthread_mutex_lock(&lock);
    for (Comm *other = open_comms; other; other = other->next)
        break_segment(other->segment, code, comm->segment->reason);
    pthread_mutex_unlock(&lock);
    return code;
}

static int fail_mismatch(Comm *comm, const Message *message) {
    char text[TEXT_BYTES];
    snprintf(text, sizeof text,
             "The ranks disagree: rank %u is in %s and expects %llu bytes, "
             "but rank %u is in %s and sent %llu.",
             comm->rank, message->envelope.call, (unsigned long long)message->envelope.size,
             message->peer, message->received.call, (unsigned long long)message->received.size);
    return break_segment(comm->segment, HCCL_BAD_CALL, text);
}

/* ---- Messages ---- */

static bool is_done(const Message *message) {
    return message->progress == sizeof(Envelope) + message->envelope.size;
}

static bool is_mismatched(const Message *message) {
    bool has_envelope = !message->is_send && message->progress == sizeof(Envelope);
    return has_envelope && memcmp(&message->received, &message->envelope, sizeof(Envelope));
}

/* Copies as much of the envelope, or else of the data, as the ring allows in one piece. */
static size_t advance(const Comm *comm, Message *message) {
    char *next;
    size_t left;
    if (message->progress < sizeof(Envelope)) {
        Envelope *envelope = message->is_send ? &message->envelope : &message->received;
        next = (char *)envelope + message->progress;
        left = sizeof(Envelope) - message->progress;
    } else {
        next = message->data + (message->progress - sizeof(Envelope));
        left = sizeof(Envelope) + message->envelope.size - message->progress;
    }

    size_t size;
    if (message->is_send) {
        Ring *ring = &comm->segment->rings[comm->rank * comm->ranks + message->peer];
        size_t at = ring->written % RING_BYTES;
        size_t vacant = RING_BYTES - (ring->written - ring->read);
        size = smaller(left, smaller(vacant, RING_BYTES - at));
        memcpy(ring->bytes + at, next, size);
        ring->written += size;
    } else {
        Ring *ring = &comm->segment->rings[message->peer * comm->ranks + comm->rank];
        size_t at = ring->read % RING_BYTES;
        size_t filled = ring->written - ring->read;
        size = smaller(left, smaller(filled, RING_BYTES - at));
        memcpy(next, ring->bytes + at, size);
        ring->read += size;
    }
    message->progress += size;
    return size;
}

/* Advances each message that is first in its ring. Gives an unfinished one, or NULL if none is. */
static Message *advance_all(const Comm *comm, Message *messages, size_t count, bool *has_moved) {
    bool is_busy[2][MOST_RANKS] = {0};
    Message *unfinished = NULL;
    for (Message *message = messages; message < messages + count; message++) {
        if (is_busy[message->is_send][message->peer]) continue;
        while (!is_done(message) && !is_mismatched(message) && advance(comm, message))
            *has_moved = true;
        if (is_mismatched(message)) return message;
        if (is_done(message)) continue;
        is_busy[message->is_send][message->peer] = true;
        if (!unfinished) unfinished = message;
    }
    return unfinished;
}

static int wait_for_all(Comm *comm, Message *messages, size_t count) {
    double last_progress = now();
    const Message *abandoned = NULL;
    for (useconds_t pause = 0;; pause = smaller(2 * pause + 10, LONGEST_PAUSE_US)) {
        double attempt = now();
        int failure = comm->segment->failure;
        bool has_moved = false;
        Message *unfinished = advance_all(comm, messages, count, &has_moved);
        if (!unfinished) return HCCL_OK;
        if (is_mismatched(unfinished)) return fail_mismatch(comm, unfinished);
        if (has_moved) {
            last_progress = now();
            pause = 0;
        } else if (failure) {
            return sim_fail(failure, comm->segment->reason);
        } else if (abandoned == unfinished) {
            return fail_waiting(comm, unfinished, HCCL_BAD_CALL, "has finished without it");
        } else if (is_deadlocked()) {
            return fail_deadlock(comm, unfinished);
        } else if (attempt - last_progress > timeout_seconds()) {
            const char *why = "did not come within HCCL_EXEC_TIMEOUT";
            return fail_waiting(comm, unfinished, HCCL_TIMEOUT, why);
        }
        /* It may have sent its part just before it left, so there is one more attempt. */
        if (has_left(comm, unfinished->peer)) abandoned = unfinished;
        announce_wait(comm->segment->states[unfinished->peer].process, last_progress, attempt);
        usleep(pause);
    }
}

/* Returns when every message is done. Those to one peer, or from one, keep their order. */
int exchange(Comm *comm, Message *messages, size_t count) {
    if (comm->segment->failure) return sim_fail(comm->segment->failure, comm->segment->reason);
    int failure = wait_for_all(comm, messages, count);
    announce_wait(0, now(), 0);
    return failure;
}
