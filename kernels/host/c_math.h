/* Branch-free forms of what libm cannot vectorise, in portable C.
   The polynomials are least-squares fits at Chebyshev points; each is good to a few ulp. */
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

#define INLINE static inline __attribute__((always_inline, unused))
#define NEST static __attribute__((noinline))
#define INF __builtin_inff()
#define NAN_F __builtin_nanf("")
#define MAXIMUM(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define MINIMUM(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
/* Contraction is off, so that a value has the same bits in every kernel that computes it. */
#ifdef __FP_FAST_FMAF
#define FMA __builtin_fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

/* Deals `tasks` to the threads as ranges from `first` to `last`. Little work wakes no thread. */
#define SHARE(tasks, work, call) \
    if (threads == 1 || (tasks) < 2 || (work) < 131072) { \
        const i64 first = 0, last = (tasks); \
        status |= call; \
    } else { \
        _Pragma("omp parallel for num_threads(threads) reduction(|: status)") \
        for (int part = 0; part < threads; part++) { \
            const i64 first = (i64)(tasks) * part / threads; \
            const i64 last = (i64)(tasks) * (part + 1) / threads; \
            status |= call; \
        } \
    }

/* Clang's own max and min start from a finite value. */
#pragma omp declare reduction(fmax : float : omp_out = GREATER(omp_out, omp_in)) initializer(omp_priv = -INF)
#pragma omp declare reduction(fmin : float : omp_out = LESSER(omp_out, omp_in)) initializer(omp_priv = INF)

/* A strip is one vector of floats. A compiler's own sum would add its lanes one after another. */
#if defined(__AVX512F__)
#define STRIP 16
#elif defined(__AVX__)
#define STRIP 8
#else
#define STRIP 4
#endif
#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
#define HALVE(type, op, into, from, n) \
    type into[n]; _Pragma("omp simd") for (int j = 0; j < n; j++) into[j] = op(from[j], from[j + n]);
/* Defines `result` from the lanes of 1, 2 or 4 strips. */
#define FOLD_1(type, op, result, lanes) \
    HALVE(type, op, result##_half, lanes, STRIP / 2) \
    HALVE(type, op, result##_quarter, result##_half, STRIP / 4) \
    type result = result##_quarter[0]; \
    for (int j = 1; j < STRIP / 4; j++) result = op(result, result##_quarter[j]);
#define FOLD_2(type, op, result, lanes) \
    HALVE(type, op, result##_one, lanes, STRIP) FOLD_1(type, op, result, result##_one)
#define FOLD_4(type, op, result, lanes) \
    HALVE(type, op, result##_two, lanes, 2 * STRIP) FOLD_2(type, op, result, result##_two)

INLINE u32 bits_of(float x) { u32 b; __builtin_memcpy(&b, &x, 4); return b; }
INLINE float float_of(u32 b) { float x; __builtin_memcpy(&x, &b, 4); return x; }

INLINE float from_bfloat16(u16 h) { return float_of((u32)h << 16); }
INLINE float round_bfloat16(float x) {
    u32 b = bits_of(x);
    return float_of(x != x ? 0x7fc00000u : (b + 0x7fffu + (b >> 16 & 1)) & 0xffff0000u);
}
INLINE u16 to_bfloat16(float x) { return (u16)(bits_of(round_bfloat16(x)) >> 16); }

INLINE float from_float16(u32 h) {
    u32 magnitude = h & 0x7fffu;
    u32 normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
    u32 subnormal = bits_of((float)(i32)magnitude * 5.9604644775390625e-8f);
    return float_of((magnitude < 0x400u ? subnormal : normal) | (h & 0x8000u) << 16);
}
INLINE u32 to_float16(float x) {
    u32 b = bits_of(x) & 0x7fffffffu;
    u32 normal = (b - (112u << 23) + 0xfffu + (b >> 13 & 1)) >> 13;
    /* Adding 0.5 leaves a multiple of 2^-24, rounded by the hardware, in the low bits. */
    u32 subnormal = bits_of(float_of(b) + 0.5f) - bits_of(0.5f);
    u32 finite = (i32)b < 113 << 23 ? subnormal : normal;
    u32 beyond = (i32)b > 0x7f800000 ? 0x7e00u : 0x7c00u;
    return ((i32)b >= 143 << 23 ? beyond : finite) | (bits_of(x) >> 16 & 0x8000u);
}

INLINE float exp_f(float x) {
    /* Lanes that underflow are computed at 0: making a subnormal is very slow on some CPUs. */
    float inside = x < -104.0f ? 0.0f : x;
    inside = 89.0f < inside ? 89.0f : inside;
    /* Adding 1.5 * 2^23 + 254 leaves n + 254 in the low bits: two exponents, with their biases. */
    float shifted = FMA(inside, 1.44269504f, 12583166.0f), n = shifted - 12583166.0f;
    float r = FMA(n, -1.42860682e-6f, FMA(n, -0.693145752f, inside)), z = r * r;
    float p = FMA(0.00139464554f, z, FMA(0.00836915716f, r, 0.041666263f));
    p = FMA(FMA(p, z, FMA(0.166665159f, r, 0.5f)), z, r) + 1.0f;
    /* 2^n in two factors, since n reaches beyond the exponents of normal numbers. */
    u32 both = bits_of(shifted), half = both >> 1;
    float y = p * float_of(half << 23) * float_of((both - half) << 23);
    return x < -104.0f ? 0.0f : y;
}

INLINE float expm1_f(float x) {
    float p = FMA(FMA(FMA(0.000199621861f, x, 0.00139821969f), x, 0.00833318204f), x, 0.041665791f);
    p = FMA(FMA(p, x, 0.166666671f), x, 0.5f);
    float near = x * FMA(p, x, 1.0f), far = exp_f(x) - 1.0f;
    return __builtin_fabsf(x) < 0.5f ? near : far;
}

INLINE float log_f(float x) {
    float scaled = x * 8388608.0f;
    i32 b = (i32)bits_of(x < 1.17549435e-38f ? scaled : x), exponent = (b - 0x3f3504f3) >> 23;
    float m = float_of((u32)b - ((u32)exponent << 23));  /* Between sqrt(1/2) and sqrt(2). */
    float n = (float)exponent - (x < 1.17549435e-38f ? 23.0f : 0.0f);
    float s = (m - 1.0f) / (m + 1.0f), z = s * s;
    float p = FMA(FMA(FMA(0.295810951f, z, 0.399887476f), z, 0.666666852f), z, 2.0f);
    float y = FMA(n, 0.693145752f, FMA(n, 1.42860682e-6f, s * p));
    y = x < INF ? y : x;
    y = x < 0.0f ? NAN_F : y;
    return x == 0.0f ? -INF : y;
}

INLINE float log1p_f(float x) {
    float u = 1.0f + x, corrected = log_f(u) * (x / (u - 1.0f));
    return (u == 1.0f) | (u == INF) ? x : corrected;
}

INLINE float tanh_f(float x) {
    float a = __builtin_fabsf(x), z = x * x;
    float p = FMA(FMA(FMA(-0.00570404253f, z, 0.0206378615f), z, -0.0537391565f), z, 0.133314318f);
    float near = FMA(FMA(p, z, -0.333332813f) * z, a, a);
    float far = 1.0f - 2.0f / (exp_f(2.0f * (a > 10.0f ? 10.0f : a)) + 1.0f);
    return __builtin_copysignf(a < 0.625f ? near : far, x);
}

INLINE float erf_f(float x) {
    float a = __builtin_fabsf(x), z = x * x, c = a > 4.0f ? 4.0f : a;
    float p = FMA(FMA(FMA(7.88249712e-5f, z, -0.000801885499f), z, 0.00518931194f), z, -0.0268543288f);
    float near = a * FMA(FMA(FMA(p, z, 0.112835975f), z, -0.376126269f), z, 1.12837917f);
    float q = FMA(FMA(FMA(0.000153278281f, c, -0.0026282423f), c, 0.0205831704f), c, -0.100535049f);
    float far = 1.0f - exp_f(FMA(FMA(FMA(q, c, -0.641047368f), c, -1.12537669f), c, -0.000754628173f));
    return __builtin_copysignf(a < 1.0f ? near : far, x);
}

INLINE double fraction(double x) { return x - __builtin_rint(x); }
/* sin(x + 2 pi phase). 1 / (2 pi) comes in parts of 28 bits, so that each product with a float is
   exact and its whole turns can be dropped: right for every float, with no slow path. */
INLINE float sine(double x, double phase) {
    double t = fraction(fraction(x * 0.15915494039654732) + fraction(x * 2.6953480142255515e-09));
    t += fraction(x * 4.038449450981451e-18) + fraction(x * 1.9241762118391763e-26);
    t += fraction(x * 4.1707168783816406e-35) + fraction(x * 3.8770419007437455e-43);
    t += x * 1.7634897189248905e-52;
    t = fraction(t + phase);
    double mirrored = __builtin_copysign(0.5, t) - t;
    t = __builtin_fabs(t) > 0.25 ? mirrored : t;
    double z = t * t, p = ((-14.3941352 * z + 42.0098057) * z - 76.7042813) * z + 81.6052262;
    return (float)(t * ((p * z - 41.3417021) * z + 6.28318531));
}
INLINE float sin_f(float x) { float y = sine(x, 0.0); return x == 0.0f ? x : y; }
INLINE float cos_f(float x) { return sine(x, 0.25); }
