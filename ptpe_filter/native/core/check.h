/* The self-check: how far the closed form is to be doubted. moments/check.py explains the method and its constants. */

#define GROUP 4 /* probes that run together: two points, and their opposites. The first probes are one group. */
#define FURTHER_GROUPS 4
#define NONLINEAR_SHARE R(0.1), R(0.2)
#define DROPPED_SHARE R(0.2), R(0.4)
#define DOMINANT_SHARE R(0.5), R(0.7)
#define MISSED_SHARE R(0.08), R(0.16)
#define PROBED_SPREAD R(2)
#define FAINT R(1e-3)

INLINE int is_judged(const linearisation *l, int o) { return l->noise[o] != R(INFINITY); }

/* The rows in which the self-check runs its points. */
INLINE matrix check_rows(const linearisation *l) { return from(l->sweep.values, l->sweep.latent + 3, 0); }

INLINE real rounding_variance(real value) { return (ROUNDING * value) * (ROUNDING * value) + NEGLIGIBLE; }

/* The largest share among the function's own outputs, and the sum of those of its hidden state. */
typedef struct {
    real worst, hidden;
} tally;

/* Count the share that `part` has of output o's variance `var`, with what that is allowed on top. */
INLINE void count_share(tally *t, const linearisation *l, int o, real part, real var) {
    const real whole = var + greater(0, l->noise[o]) + rounding_variance(l->output.at[o]);
    const real share = 0 * (part + whole) == 0 ? part / whole : R(INFINITY);
    if (o >= l->sweep.f->own_size) t->hidden += share;
    else if (is_judged(l, o) && share > t->worst) t->worst = share;
}

INLINE real worst_share(tally t, const ptpe_function *f) {
    return greater(t.worst, t.hidden / R(larger(1, f->output_size - f->own_size)));
}

/* From 0 at `start` to 1 at `end`. */
INLINE real ramp(real share, real start, real end) {
    return share <= start ? 0 : share < end ? (share - start) / (end - start) : 1;
}

/* The sum of squares of each of a vector of columns. */
INLINE vec column_squares(matrix x, int rows) {
    vec sum = ZERO;
    for (int c = 0; c < rows; c++) sum += load(ROW(x, c)) * load(ROW(x, c));
    return sum;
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
            linear += only(column_squares(from(s->values, 1, op->a + i), s->latent), op->a_size - i);
            residuals += only(load(ROW(s->values, s->latent + 1) + op->a + i), op->a_size - i);
        }
        const real dropped = lane_sum(residuals), whole = dropped + lane_sum(linear);
        if (dropped > NEGLIGIBLE && 0 * whole == 0) largest = greater(largest, dropped / whole);
    }
    return largest;
}

/* Fill a row of `residuals` for each of a group of `probes`, with each source's orders from 2 on. Opposite probes share
 * their Hermite terms, of which the odd ones change sign. */
INLINE void probe_sources(matrix residuals, const sweep *s, const real *probes, const int unit_top) {
    EACH_VECTOR(i, s->f->sources) {
        const int top = i < s->f->unit_sources ? unit_top : 2; /* products stop at order 2 */
        vec t[2] = {ZERO, ZERO}, var = ZERO;
        for (int c = 0; c < s->latent; c++) {
            const vec direction = load(ROW(s->directions, c) + i);
            t[0] += probes[c] * direction, t[1] += probes[s->latent + c] * direction, var += direction * direction;
        }
        UNROLL for (int p = 0; p < 2; p++) {
            vec before = ONE, term = t[p], sum = ZERO, mirrored = ZERO;
            UNROLL for (int k = 2; k <= unit_top && k <= top; k++) {
                const vec next = hermite_next(term, before, t[p], var, k - 1);
                const vec part = load(ROW(s->orders, k - 2) + i) * next;
                before = term, term = next, sum += part, mirrored += k % 2 ? -part : part;
            }
            store(ROW(residuals, p) + i, sum), store(ROW(residuals, p + 2) + i, mirrored);
        }
    }
}

/* For each output, add the squares of f - g at a group of `probes` to `missed`, and those of f - mean to `spread`. */
static void probe_group(const linearisation *l, const real *probes) {
    const sweep *s = &l->sweep;
    const ptpe_function *f = s->f;
    const matrix values = check_rows(l), residuals = l->probed;
    run_offsets(l, values, probes, GROUP);
    if (LANES > 1 && s->top == USUAL_TOP) probe_sources(residuals, s, probes, USUAL_TOP);
    else probe_sources(residuals, s, probes, s->top);
    for (int o = 0; o < f->output_size; o++) {
        vec sums[GROUP] = {ZERO, ZERO, ZERO, ZERO};
        real expected[GROUP];
        EACH_VECTOR(i, f->sources) {
            UNROLL for (int p = 0; p < GROUP; p++) sums[p] += load(ROW(s->slopes, o) + i) * load(ROW(residuals, p) + i);
        }
        four_lane_sums(expected, sums);
        for (int p = 0; p < GROUP; p++) {
            for (int c = 0; c < f->latent; c++) expected[p] += probes[p * f->latent + c] * ROW(l->output, c + 1)[o];
            real miss = ROW(values, p)[f->output + o] - l->output.at[o] - expected[p];
            miss += f->periods ? turns(f, o, miss) : 0;
            l->missed[o] += miss * miss, l->spread[o] += (expected[p] + miss) * (expected[p] + miss);
        }
    }
}

/* The variance of output o that probes cannot vouch for. */
static real unseen_variance(const linearisation *l, int o) {
    const sweep *s = &l->sweep;
    const real *slopes = ROW(s->slopes, o);
    vec lone = ZERO;
    EACH_VECTOR(i, s->f->sources) lone += load(slopes + i) * load(slopes + i) * load(s->lone + i);
    return lane_sum(lone) + (s->f->may_jump && period_of(s->f, o) > 0 ? ROW(l->omega, o)[o] : 0);
}

/* How far `count` groups of probes, from number `first` on, cast doubt on the closed form, from 0 to 1. */
static real probe(const linearisation *l, int first, int count) {
    const ptpe_function *f = l->sweep.f;
    const real each = 1 / R(GROUP * count);
    tally t = {0, 0};
    clear(l->missed, f->output_size), clear(l->spread, f->output_size);
    for (int i = first; i < first + count; i++) probe_group(l, (const real *)f->probes + i * GROUP * f->latent);
    for (int o = 0; o < f->output_size; o++) {
        const real var = l->variances[o], seen = PROBED_SPREAD * each * l->spread[o];
        count_share(&t, l, o, each * l->missed[o] + unseen_variance(l, o) + 0 * var, seen < var ? seen : var);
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

/* Fill `variances` from the closed form, and the hidden state's part of `noise` from those. */
static void find_variances(const linearisation *l) {
    const int m = l->sweep.f->output_size, own = l->sweep.f->own_size;
    real hidden = 0;
    EACH_VECTOR(i, m) store(l->variances + i, column_squares(from(l->output, 1, i), l->sweep.latent));
    for (int o = 0; o < m; o++) l->variances[o] += ROW(l->omega, o)[o];
    for (int o = own; o < m; o++) hidden += l->variances[o];
    for (int o = own; o < m; o++) l->noise[o] = 0 * hidden == 0 ? FAINT * hidden / R(m - own) : 0;
}

/* The weight that points should get beside the closed form which `l` holds, from 0 to 1. */
static real doubt(const linearisation *l) {
    const ptpe_function *f = l->sweep.f;
    tally t = {0, 0};
    if (f->trusts_tables && tables_stand_in(&l->sweep)) return 0;
    find_variances(l);
    for (int o = 0; o < f->output_size; o++) count_share(&t, l, o, ROW(l->omega, o)[o], l->variances[o]);
    const real share = worst_share(t, f), further = ramp(share, DOMINANT_SHARE);
    real weight = ramp(share, NONLINEAR_SHARE);
    if (weight < 1) weight = greater(weight, ramp(dropped_share(&l->sweep), DROPPED_SHARE));
    if (weight > 0) weight *= probe(l, 0, 1);
    return further > weight ? greater(weight, further * probe(l, 1, FURTHER_GROUPS)) : weight;
}
