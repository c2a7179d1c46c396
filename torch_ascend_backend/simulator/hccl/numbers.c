/* HCCL's element types, and its reductions over them. */
#include <string.h>

#include "hccl.h"

static const struct {
    const char *name;
    size_t width;
} TYPES[] = {
    [INT8] = {"int8", 1},     [INT16] = {"int16", 2},   [INT32] = {"int32", 4},
    [INT64] = {"int64", 8},   [UINT8] = {"uint8", 1},   [UINT16] = {"uint16", 2},
    [UINT32] = {"uint32", 4}, [UINT64] = {"uint64", 8}, [INT128] = {"int128", 16},
    [FP16] = {"float16", 2},  [BF16] = {"bfloat16", 2}, [FP32] = {"float32", 4},
    [FP64] = {"float64", 8},
};

/* All the types after these are floats of one byte. */
size_t width_of(int type) { return type <= INT128 ? TYPES[type].width : 1; }
const char *name_of(int type) { return type <= INT128 ? TYPES[type].name : "float8"; }

bool is_float(int type) {
    return type == FP16 || type == BF16 || type == FP32 || type == FP64 || type > INT128;
}

/* ---- Half types, by hand, since `_Float16` needs a recent compiler ---- */

typedef union {
    float value;
    uint32_t bits;
} Single;

static float from_bf16(uint16_t bits) { return (Single){.bits = (uint32_t)bits << 16}.value; }

static uint16_t to_bf16(float value) {
    if (value != value) return 0x7fc0;
    uint32_t bits = (Single){value}.bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; /* To nearest, and ties to even. */
}

static float from_fp16(uint16_t bits) {
    Single magnitude = {.bits = (bits & 0x7fffu) << 13};
    if ((bits & 0x7c00) == 0x7c00) magnitude.bits |= 0x7f800000; /* Infinity or NaN. */
    else magnitude.value *= 0x1p112f; /* The difference between the exponents' biases. */
    return bits & 0x8000 ? -magnitude.value : magnitude.value;
}

static uint16_t to_fp16(float value) {
    if (value != value) return 0x7e00;
    uint16_t sign = (Single){value}.bits >> 16 & 0x8000;
    float magnitude = sign ? -value : value;
    if (magnitude >= 65520) return sign | 0x7c00;
    uint32_t bits = (Single){magnitude * 0x1p-112f}.bits;
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

/* ---- Reductions ---- */

static double load_float(const char *at, int type) {
    if (type == FP16) return from_fp16(*(const uint16_t *)at);
    if (type == BF16) return from_bf16(*(const uint16_t *)at);
    return type == FP32 ? *(const float *)at : *(const double *)at;
}

static void store_float(char *at, int type, double value) {
    if (type == FP16) *(uint16_t *)at = to_fp16(value);
    else if (type == BF16) *(uint16_t *)at = to_bf16(value);
    else if (type == FP32) *(float *)at = value;
    else *(double *)at = value;
}

static double combine_floats(double a, double b, int op) {
    if (op == SUM || a != a || b != b) return a + b;
    if (op == PRODUCT) return a * b;
    return (op == MAXIMUM) == (b > a) ? b : a;
}

static int64_t load_integer(const char *at, int type) {
    if (type == INT8) return *(const int8_t *)at;
    if (type == INT16) return *(const int16_t *)at;
    if (type == INT32) return *(const int32_t *)at;
    int64_t value = 0;
    memcpy(&value, at, width_of(type)); /* Both supported processors are little-endian. */
    return value;
}

static int64_t combine_integers(int64_t a, int64_t b, int op) {
    if (op == SUM) return (uint64_t)a + (uint64_t)b;
    if (op == PRODUCT) return (uint64_t)a * (uint64_t)b;
    return (op == MAXIMUM) == (b > a) ? b : a;
}

/* In the order of the ranks, so that every rank gets the same bits. */
void reduce_arrays(char *to, const char *from, size_t stride, uint32_t ranks, size_t size,
                   int type, int op) {
    for (size_t at = 0; at < size; at += width_of(type)) {
        if (is_float(type)) {
            double total = load_float(from + at, type);
            for (uint32_t rank = 1; rank < ranks; rank++)
                total = combine_floats(total, load_float(from + rank * stride + at, type), op);
            store_float(to + at, type, total);
        } else {
            int64_t total = load_integer(from + at, type);
            for (uint32_t rank = 1; rank < ranks; rank++)
                total = combine_integers(total, load_integer(from + rank * stride + at, type), op);
            memcpy(to + at, &total, width_of(type));
        }
    }
}
