/* Move numbers between the lanes of vectors. Dealing out the even and the odd lanes of two vectors is all it takes. */

#if PTPE_VECTOR_BYTES
#if PTPE_VECTOR_BYTES == 16 && !PTPE_FLOAT
#define EVERY_OTHER(i) i, i + 2
#elif PTPE_VECTOR_BYTES == (PTPE_FLOAT ? 16 : 32)
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6
#elif PTPE_VECTOR_BYTES == (PTPE_FLOAT ? 32 : 64)
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#else
#define EVERY_OTHER(i) \
    i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, i + 16, i + 18, i + 20, i + 22, i + 24, i + 26, \
        i + 28, i + 30
#endif
#ifdef __clang__
#define DEAL(a, b, first) __builtin_shufflevector(a, b, EVERY_OTHER(first))
#else
#define DEAL(a, b, first) __builtin_shuffle(a, b, (mask){EVERY_OTHER(first)})
#endif
#else
#define DEAL(a, b, first) ((first) ? (b) : (a))
#endif

/* Transpose LANES vectors. */
INLINE void transpose_block(vec *rows) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vec dealt[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            const vec a = rows[2 * i], b = rows[2 * i + 1];
            dealt[i] = DEAL(a, b, 0), dealt[LANES / 2 + i] = DEAL(a, b, 1);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = dealt[i];
    }
}

/* Add up the lanes of each of `count` vectors, which is a power of two. The sums, in order, replace the first lanes. */
INLINE void sum_each(vec *v, const int count) {
    UNROLL for (int round = 2; round <= LANES; round *= 2) {
        UNROLL for (int i = 0; i < larger(1, count / round); i++) {
            const vec a = v[2 * i], b = round > count ? a : v[2 * i + 1];
            v[i] = DEAL(a, b, 0) + DEAL(a, b, 1);
        }
    }
}
