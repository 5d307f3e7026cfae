/* From the gradient against a unit's expansion to those against its input's mean and variance.
 *
 * The coefficients A_k = E[phi^(k)] / k! of a unit with true moments have higher ones as their slopes:
 *     dA_k/dmean = (k + 1) A_(k+1),    dA_k/dvar = (k + 1) (k + 2) A_(k+2) / 2.
 * So this takes the series two orders further. It holds a_k = s^k sqrt(k!) A_k.
 */

#define LEAST_VARIANCE R(1e-100)          /* the series is taken at no less, so that s^3 can be divided out again */
#define LEAST_QUADRATURE_VARIANCE R(1e-8) /* below this, a quadrature's A_2 and A_3 drown in its error */
#define FLAT R(1e-8)                      /* of a_1: an a_2 and a_3 below this may be a table's error */
#define EXCESS_STEP R(1e-4)               /* of s and of the variance, for a difference of what the orders miss */

/* A gradient or a slope, against the mean and the variance of a unit's input. */
typedef struct {
    vec mean, var;
} by_moments;

INLINE void add_by_moments(by_moments *to, vec grad, by_moments slope) {
    to->mean += chain(grad, slope.mean), to->var += chain(grad, slope.var);
}

INLINE int is_logistic(const ptpe_op *op) { return op->unit == PTPE_TANH || op->unit == PTPE_SIGMOID; }

INLINE int is_by_quadrature(const ptpe_op *op) {
    return op->unit == PTPE_MISH || op->unit == PTPE_GELU_TANH || op->unit == PTPE_ATAN;
}

INLINE int has_corners(const ptpe_op *op) {
    const int unit = op->unit;
    return unit == PTPE_CLAMP || unit == PTPE_ELU || unit == PTPE_CAPPED_EXP || unit == PTPE_STEP ||
           unit == PTPE_FLOOR || unit == PTPE_TABLE;
}

static void any_series(expansion *e, const ptpe_op *op, const real *constants, vec mean, vec var, int count, int top) {
    series_to(e, op, constants, mean, var, var * inverse_sqrt(var), count, top);
}

static vec excess_at(const ptpe_op *op, const real *constants, vec mean, vec var, int count, int top) {
    expansion e;
    any_series(&e, op, constants, mean, var, count, top);
    return tail_of(&e, top).excess;
}

/* The slopes of the variance that the orders up to `top` miss. A unit's whole variance follows no rule, so these are
 * central differences. */
static by_moments excess_slopes(const ptpe_op *op, const real *constants, vec mean, vec var, int count, int top) {
    const vec above = mean + EXCESS_STEP * vsqrt(var), below = 2 * mean - above, widening = EXCESS_STEP * var;
    const vec moved =
        excess_at(op, constants, above, var, count, top) - excess_at(op, constants, below, var, count, top);
    const vec wider = excess_at(op, constants, mean, var + widening, count, top);
    const vec narrower = excess_at(op, constants, mean, var - widening, count, top);
    return (by_moments){choose(above > below, moved / (above - below), ZERO), (wider - narrower) / (2 * widening)};
}

/* For a pole or log1p, whose moments are those of a Taylor series of the second order. */
static by_moments reverse_taylor(const expansion *grad, const ptpe_op *op, vec mean, vec var, int count) {
    const real p = op->unit == PTPE_LOG1P ? 0 : R(op->params[0]);
    const vec over = safe_inverse_sqrt(var), at = taylor_point(op, mean, var * over);
    const vec distance = op->unit == PTPE_LOG1P ? 1 + at : at, inverse = choose(distance != 0, 1 / distance, ZERO);
    const vec first = by_lane(op, NULL, at, count).slope, second = (p - 1) * first * inverse;
    const vec on_curve = grad->mean / 2 + over_root(2) * grad->a[2] + chain(grad->residual, second * var);
    const vec on_point = chain(grad->mean, first) + chain(grad->gain, second) +
                         chain(on_curve, (p - 2) * second * inverse * var);
    const vec as_it_widens = choose(distance < 0, -over, over) / 2; /* a point that is s from the pole moves */
    return (by_moments){choose(at == mean, on_point, ZERO),
                        chain(on_curve, second) + choose(at == mean, ZERO, on_point * as_it_widens)};
}

/* Undo the scaling of the tail: `raw` gets the gradients against the series' own orders, and against the excess as its
 * `residual`. */
INLINE void reverse_tail(expansion *raw, const expansion *grad, const expansion *e, series_tail t, const int top) {
    const vec over_held = choose(t.held > SQUARABLE, reciprocal(at_least(t.held, splat(SQUARABLE))), ZERO);
    const vec on_scale = grad->a[top] * e->a[top] + grad->a[top - 1] * e->a[top - 1];
    const vec on_ratio = on_scale * reciprocal(2 * t.scale) * over_held;
    const vec on_own = -on_ratio * (t.missing * over_held);
    const vec on_missing = grad->residual + on_ratio * (t.own * over_held);
    UNROLL for (int k = 2; k <= top; k++) {
        raw->a[k] =
            2 * e->a[k] * grad->residual + (k < top - 1 ? grad->a[k] : t.scale * grad->a[k] + 2 * e->a[k] * on_own);
    }
    raw->residual = choose(t.missing > 0, choose(t.missing < t.excess, 2 * on_missing, on_missing), ZERO);
}

INLINE by_moments reverse_series(const expansion *grad, const ptpe_op *op, const real *constants, vec mean,
                                 vec given_var, int count, const int top, const int logistic) {
    const vec var = at_least(given_var, splat(is_by_quadrature(op) ? LEAST_QUADRATURE_VARIANCE : LEAST_VARIANCE));
    const vec over = inverse_sqrt(var), over_var = over * over;
    const mask is_certain = given_var < LEAST_VARIANCE;
    expansion e, raw;
    if (logistic) logistic_unit(&e, op, constants, mean, var, var * over, top + 2);
    else any_series(&e, op, constants, mean, var, count, top + 2);

    vec curvature = root_of(2) * e.a[2] * over_var, third = root_of(6) * e.a[3] * over_var * over; /* their means */
    const mask is_flat = is_certain | (vabs(e.a[2]) + vabs(e.a[3]) < FLAT * vabs(e.gain) * var * over);
    if (!logistic && has_corners(op) && lane_bits(is_flat & first_lanes(count))) {
        const tangent at = unit_at(op, constants, mean, count);
        const vec second = curvature_at(op, constants, mean, at, count); /* the others are lines or exponentials */
        third =
            choose(is_flat, op->unit == PTPE_TABLE ? table_derivative(op, constants, mean, count, 3) : second, third);
        curvature = choose(is_flat, second, curvature), e.gain = choose(is_certain, at.slope, e.gain);
    }
    const by_moments of_mean = {e.gain, curvature / 2}, of_gain = {curvature, third / 2};

    const series_tail t = tail_of(&e, top);
    by_moments total = {ZERO, ZERO};
    reverse_tail(&raw, grad, &e, t, top);
    if (logistic) { /* E[tanh^2] = 1 - gain, and E[sigmoid^2] = mean - gain */
        const vec on_residual = raw.residual;
        add_by_moments(&total, on_residual * (R(op->unit == PTPE_SIGMOID) - 2 * e.mean), of_mean);
        add_by_moments(&total, -on_residual * (1 + 2 * e.gain * var), of_gain);
        total.var -= on_residual * e.gain * e.gain;
        UNROLL for (int k = 2; k <= top; k++) raw.a[k] -= 2 * e.a[k] * on_residual;
    } else if (lane_bits((raw.residual != 0) & first_lanes(count))) {
        add_by_moments(&total, raw.residual, excess_slopes(op, constants, mean, var, count, top));
    }
    UNROLL for (int k = 2; k <= top; k++) {
        const vec widening = (R(k) * e.a[k] + root_of((k + 1) * (k + 2)) * e.a[k + 2]) * over_var / 2;
        add_by_moments(&total, raw.a[k], (by_moments){root_of(k + 1) * e.a[k + 1] * over, widening});
    }
    total.mean = choose(is_certain, ZERO, total.mean), total.var = choose(is_certain, ZERO, total.var);
    add_by_moments(&total, grad->mean, of_mean), add_by_moments(&total, grad->gain, of_gain);
    return total;
}

/* `grad` holds the gradients against what `expand` gives. Only the first `count` lanes matter. */
static by_moments reverse_expansion(const expansion *grad, const ptpe_op *op, const real *constants, vec mean, vec var,
                                    int count, int top) {
    if (op->unit == PTPE_POLE || op->unit == PTPE_LOG1P) return reverse_taylor(grad, op, mean, var, count);
    if (top == USUAL_TOP && is_logistic(op)) return reverse_series(grad, op, constants, mean, var, count, USUAL_TOP, 1);
    return reverse_series(grad, op, constants, mean, var, count, top, 0);
}
