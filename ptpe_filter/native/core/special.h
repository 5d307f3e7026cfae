/* The exponential and the normal distribution, on vectors. */
#include "mills.h"

#define DENSITY_AT_ZERO R(0.39894228040143267794)

/* For x <= 0, exp(x) = scale (1 + result). Far down, it stays at a tiny normal number. */
INLINE vec exp_parts(vec x, vec *scale) {
#if PTPE_VECTOR_BYTES
    static const real inverse_factorials[] = {R(1),       R(1),        R(1. / 2),    R(1. / 6),     R(1. / 24),
                                              R(1. / 120), R(1. / 720), R(1. / 5040), R(1. / 40320), R(1. / 362880),
                                              R(1. / 3628800), R(1. / 39916800), R(1. / 479001600)};
    const int degree = PTPE_FLOAT ? 7 : 12, bits = PTPE_FLOAT ? 23 : 52;
    const real bias = PTPE_FLOAT ? 127 : 1023, shift = R(1.5) * R((whole)1 << bits) + bias;
    x = at_least(x, splat(PTPE_FLOAT ? -87 : -708));
    vec shifted = x * R(1.44269504088896340736) + shift, turns = shifted - shift;
    vec r = x - turns * R(0.693145751953125) - turns * R(1.42860682030941723212e-6);
    vec sum = splat(inverse_factorials[degree]);
    UNROLL for (int k = degree - 1; k > 0; k--) sum = sum * r + inverse_factorials[k];
    *scale = (vec)(((mask)shifted & 2047) << bits);
    return sum * r;
#else
    *scale = x > R(-0.5) ? 1 : LIBM(exp)(x);
    return x > R(-0.5) ? LIBM(expm1)(x) : 0;
#endif
}

INLINE vec exp_negative(vec x) {
    vec scale, part = exp_parts(x, &scale);
    return scale * part + scale;
}

INLINE vec expm1_negative(vec x) {
    vec scale, part = exp_parts(x, &scale);
    return scale * part + (scale - 1);
}

/* log(1 + x) for x from 0 to 1, by the series of atanh. */
INLINE vec log1p_unit(vec x) {
    vec w = x * reciprocal(2 + x), sum = ZERO;
    const int degree = PTPE_FLOAT ? 15 : 31;
    UNROLL for (int k = degree; k > 0; k -= 2) sum = sum * (w * w) + R(2) / R(k);
    return sum * w;
}

INLINE vec density(vec t) { return DENSITY_AT_ZERO * exp_negative(R(-0.5) * t * t); }

/* Phi(-t) / density(t), for t >= 0. */
INLINE vec mills(vec t) {
    vec u = reciprocal(1 + t * R(1 / MILLS_KNEE)), v = 2 * u - 1, sum = splat(MILLS[0]);
    UNROLL for (int k = 1; k < (int)(sizeof MILLS / sizeof *MILLS); k++) sum = sum * v + MILLS[k];
    return sum * u;
}

/* Phi(-t), for any t. */
INLINE vec normal_tail(vec t) {
    vec distance = at_most(vabs(t), splat(40)), tail = density(distance) * mills(distance);
    return choose(t < 0, 1 - tail, tail);
}

INLINE real wrap_angle(real x) { return x - 2 * PI * LIBM(floor)(x / (2 * PI) + R(0.5)); }
