/* The self-check: how far the closed form is to be doubted. moments/check.py explains the method and its constants. */

#define PROBES 4
#define NONLINEAR_SHARE R(0.1)
#define DROPPED_SHARE R(0.2)
#define MISSED_SHARE R(0.08)
#define PROBED_SPREAD R(2)

INLINE int is_judged(const linearisation *l, int o) { return o >= l->sweep.f->own_size || l->noise[o] != R(INFINITY); }

/* The rows in which the self-check runs its points. */
INLINE matrix check_rows(const linearisation *l) { return from(l->sweep.values, l->sweep.latent + 3, 0); }

INLINE real rounding_variance(real value) { return (ROUNDING * value) * (ROUNDING * value) + NEGLIGIBLE; }

/* The largest share among the function's own outputs, and the sum of those of its hidden state. */
typedef struct {
    real worst, hidden;
} tally;

/* Count the share that `part` has of output o's variance `var`, with what that is allowed on top. */
INLINE void count_share(tally *t, const linearisation *l, int o, real part, real var) {
    const int is_own = o < l->sweep.f->own_size;
    const real noise = is_own && l->noise[o] > 0 ? l->noise[o] : 0;
    const real whole = var + noise + rounding_variance(l->output.at[o]);
    const real share = 0 * (part + whole) == 0 ? part / whole : R(INFINITY);
    if (!is_own) t->hidden += share;
    else if (is_judged(l, o) && share > t->worst) t->worst = share;
}

INLINE real worst_share(tally t, const ptpe_function *f) {
    return greater(t.worst, t.hidden / R(larger(1, f->output_size - f->own_size)));
}

/* 0 up to the threshold, and 1 from twice that. */
INLINE real ramp(real share, real threshold) {
    return share <= threshold ? 0 : share < 2 * threshold ? share / threshold - 1 : 1;
}

/* The largest share of residuals in the variance of a dense map's input, where units come after it. */
static real dropped_share(const sweep *s) {
    const ptpe_op *op = s->f->ops + s->f->op_count - 1;
    real largest = 0;
    while (op > s->f->ops && op->source < 0) op--;
    for (; op > s->f->ops; op--) {
        if (op->kind != PTPE_DENSE || op->a_level != PTPE_LEVEL_NONLINEAR) continue;
        vec residuals = ZERO, linear = ZERO;
        EACH_VECTOR(i, op->a_size) {
            vec squares = ZERO;
            for (int c = 1; c <= s->latent; c++) {
                squares += load(ROW(s->values, c) + op->a + i) * load(ROW(s->values, c) + op->a + i);
            }
            linear += only(squares, op->a_size - i);
            residuals += only(load(ROW(s->values, s->latent + 1) + op->a + i), op->a_size - i);
        }
        const real dropped = lane_sum(residuals), whole = dropped + lane_sum(linear);
        if (dropped > NEGLIGIBLE && 0 * whole == 0) largest = greater(largest, dropped / whole);
    }
    return largest;
}

/* Fill the first PROBES rows of `residuals` with each source's orders from 2 on, at each probe. A pair of probes shares
 * its Hermite terms, of which the odd ones change sign. */
static void probe_sources(matrix residuals, const sweep *s) {
    const real *probes = (const real *)s->f->probes;
    EACH_VECTOR(i, s->f->sources) {
        const int top = i < s->f->unit_sources ? s->top : 2; /* products stop at order 2 */
        vec t[2] = {ZERO, ZERO}, var = ZERO;
        for (int c = 0; c < s->latent; c++) {
            const vec direction = load(ROW(s->directions, c) + i);
            t[0] += probes[c] * direction, t[1] += probes[s->latent + c] * direction, var += direction * direction;
        }
        UNROLL for (int p = 0; p < 2; p++) {
            vec before = ONE, term = t[p], sum = ZERO, mirrored = ZERO;
            for (int k = 2; k <= top; k++) {
                const vec next = hermite_next(term, before, t[p], var, k - 1);
                const vec part = load(ROW(s->orders, k - 2) + i) * next;
                before = term, term = next, sum += part, mirrored += k % 2 ? -part : part;
            }
            store(ROW(residuals, p) + i, sum), store(ROW(residuals, p + 2) + i, mirrored);
        }
    }
}

/* How far f - g at the probes casts doubt on the closed form, from 0 to 1. */
static real probe(const linearisation *l) {
    const sweep *s = &l->sweep;
    const ptpe_function *f = s->f;
    const matrix values = check_rows(l), residuals = l->probed;
    tally t = {0, 0};
    run_offsets(l, values, (const real *)f->probes, PROBES);
    probe_sources(residuals, s);
    for (int o = 0; o < f->output_size; o++) {
        vec sums[PROBES] = {ZERO, ZERO, ZERO, ZERO}, lone = ZERO;
        EACH_VECTOR(i, f->sources) {
            const vec slope = load(ROW(s->slopes, o) + i);
            UNROLL for (int p = 0; p < PROBES; p++) sums[p] += slope * load(ROW(residuals, p) + i);
            lone += slope * slope * load(s->lone + i);
        }
        real expected[PROBES], missed = 0, spread = 0;
        four_lane_sums(expected, sums);
        for (int p = 0; p < PROBES; p++) {
            const real *offset = (const real *)f->probes + p * f->latent;
            for (int c = 0; c < f->latent; c++) expected[p] += offset[c] * ROW(l->output, c + 1)[o];
            real miss = ROW(values, p)[f->output + o] - l->output.at[o] - expected[p];
            miss += turns(f, o, miss);
            missed += miss * miss / PROBES, spread += (expected[p] + miss) * (expected[p] + miss) / PROBES;
        }
        const real var = output_cov(l, o, o), seen = PROBED_SPREAD * spread;
        const real unseen = lane_sum(lone) + (f->may_jump && period_of(f, o) > 0 ? ROW(l->omega, o)[o] : 0);
        count_share(&t, l, o, missed + unseen + 0 * var, seen < var ? seen : var);
    }
    return ramp(worst_share(t, f), MISSED_SHARE);
}

static int tables_stand_in(const sweep *s) {
    for (const ptpe_op *op = s->f->ops; op < s->f->ops + s->f->op_count; op++) {
        const int is_stand_in = op->kind == PTPE_UNIT && op->unit == PTPE_TABLE && (int)op->params[0] == TABLE_STAND_IN;
        if (is_stand_in && !all_finite(s->values.at + op->out, op->size)) return 0;
    }
    return 1;
}

/* The weight that points should get beside the closed form which `l` holds, from 0 to 1. */
static real doubt(const linearisation *l) {
    const ptpe_function *f = l->sweep.f;
    tally t = {0, 0};
    if (f->trusts_tables && tables_stand_in(&l->sweep)) return 0;
    for (int o = 0; o < f->output_size; o++) count_share(&t, l, o, ROW(l->omega, o)[o], output_cov(l, o, o));
    real suspicion = ramp(worst_share(t, f), NONLINEAR_SHARE);
    if (suspicion < 1) suspicion = greater(suspicion, ramp(dropped_share(&l->sweep), DROPPED_SHARE));
    return suspicion > 0 ? suspicion * probe(l) : 0;
}
