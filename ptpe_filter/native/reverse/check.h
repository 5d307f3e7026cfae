/* Reverse the self-check's weight, where that lies on one of its ramps. The closed form must be in place. This adds to
 * the gradients against its moments, and to those within its sweep. */

INLINE real ramp_slope(real share, real start, real end) {
    return share > start && share < end ? 1 / (end - start) : 0;
}

/* `shares` are as `worst_share` has left them, and `worst` is what it gave. Fill `part` and `total` with the gradients
 * against its parts and its variances, and add to that against the noise. */
static void reverse_worst_share(const linearisation_gradient *g, const real *shares, const real *variances, real worst,
                                real grad) {
    const linearisation *l = g->l;
    const int m = l->sweep.f->output_size, own = l->sweep.f->own_size;
    int first = 0;
    while (first < own && !(is_judged(l, first) && shares[first] == worst)) first++;
    const int end = first < own ? first + 1 : m; /* one output, or else the hidden state's average */
    clear(g->check.part, m), clear(g->check.total, m);
    for (int o = first; grad != 0 && o < end; o++) {
        const real total = variances[o] + greater(0, l->noise[o]) + ROUNDING_VARIANCE(l->output.at[o]);
        g->check.part[o] = grad / R(end - first) / total;
        g->noise[o] += g->check.total[o] = -g->check.part[o] * shares[o];
    }
}

/* `expected` (GROUP, outputs) is the gradient against the polynomial at a group of `probes`. */
static void reverse_polynomial(const linearisation_gradient *g, const real *probes, matrix expected) {
    const sweep_gradient *swept = &g->sweep;
    const sweep *s = swept->s;
    const int m = s->f->output_size, sources = s->f->sources;
    multiply(from(g->output, 1, 0), (view){probes, 1, s->latent}, expected, s->latent, GROUP, m, 1);
    multiply(swept->slopes, transposed(expected), g->l->probed, m, GROUP, sources, 1);
    multiply(g->check.residuals, as_is(expected), s->slopes, GROUP, m, sources, 0);
    EACH_VECTOR(i, sources) for (int p = 0; p < GROUP; p++) {
        const real *probe = probes + p * s->latent;
        const vec grad = load(ROW(g->check.residuals, p) + i);
        const vec var = column_squares(from(s->directions, 0, i), s->latent);
        vec t = ZERO, on_t = ZERO, on_var = ZERO, before = ONE;
        for (int c = 0; c < s->latent; c++) t += probe[c] * load(ROW(s->directions, c) + i);
        vec term = t;
        for (int k = 2; k <= (i < s->f->unit_sources ? s->top : 2); k++) { /* a Hermite term's slopes are lower ones */
            const vec next = hermite_next(term, before, t, var, k - 1), weight = grad * load(ROW(s->orders, k - 2) + i);
            add_at(ROW(swept->orders, k - 2) + i, grad * next, LANES);
            on_t += weight * root_of(k) * term, on_var -= weight * root_of(k * (k - 1)) / 2 * before;
            before = term, term = next;
        }
        for (int c = 0; c < s->latent; c++) {
            add_at(ROW(swept->directions, c) + i, probe[c] * on_t + 2 * on_var * load(ROW(s->directions, c) + i),
                   LANES);
        }
    }
}

/* Reverse `pass_variances`, where the sources had these `variances`. It gives the gradient against a vector of those,
 * from number i on, and adds to that against T. */
INLINE vec reverse_passed(const sweep_gradient *g, const real *grad, vec variances, int i) {
    vec sum = ZERO;
    for (int o = 0; o < g->s->f->output_size; o++) {
        const vec slope = load(ROW(g->s->slopes, o) + i);
        sum += grad[o] * slope * slope, add_at(ROW(g->slopes, o) + i, 2 * grad[o] * slope * variances, LANES);
    }
    return sum;
}

/* `probe` must just have given `found` for the same groups. */
static void reverse_probe(const linearisation_gradient *g, int first, int count, real found, real grad) {
    const linearisation *l = g->l;
    const ptpe_function *f = l->sweep.f;
    const check_gradient *c = &g->check;
    const int m = f->output_size;
    const real twice_each = 2 / R(GROUP * count), *on_missed = c->part;
    if (!(found > 0 && found < 1)) return;
    real worst = mean_of(l->missed + f->own_size, m - f->own_size);
    for (int o = 0; o < f->own_size; o++) worst = is_judged(l, o) ? greater(worst, l->missed[o]) : worst;
    reverse_worst_share(g, l->missed, l->spread, worst, grad * ramp_slope(worst, MISSED_SHARE));
    real *on_seen = c->total;
    for (int o = 0; o < m; o++) {
        if (!(l->spread[o] < l->variances[o])) c->variances[o] += on_seen[o], on_seen[o] = 0;
        if (f->may_jump && period_of(f, o) > 0) ROW(g->omega, o)[o] += on_missed[o];
    }
    EACH_VECTOR(i, f->sources) {
        add_at(g->sweep.lone + i, reverse_passed(&g->sweep, on_missed, load(l->sweep.lone + i), i), LANES);
    }
    for (int group = first; group < first + count; group++) {
        const real *probes = (const real *)f->probes + group * GROUP * f->latent;
        probe_group(l, probes);
        EACH_VECTOR(i, m) for (int p = 0; p < GROUP; p++) {
            const vec miss = miss_at(l, p, i), deviation = miss + load(ROW(l->expected, p) + i);
            const vec on_miss = twice_each * chain(load(on_missed + i), miss);
            const vec on_value = on_miss + twice_each * PROBED_SPREAD * chain(load(on_seen + i), deviation);
            store(ROW(c->at_probes, p) + i, on_value), store(ROW(c->expected, p) + i, -on_miss);
            add_at(g->output.at + i, -on_value, m - i);
        }
        reverse_polynomial(g, probes, c->expected);
        reverse_offsets(g, probes, c->at_probes, GROUP);
    }
}

static void reverse_dropping(const sweep_gradient *g, dropping d, real grad) {
    const int slot = d.op->a, size = d.op->a_size;
    EACH_VECTOR(i, size) add_at(extra_gradients(g) + slot + i, splat(grad * (1 - d.share) / d.whole), size - i);
    add_matrix(from(g->values, 1, slot), from(g->s->values, 1, slot), -2 * grad * d.share / d.whole, g->s->latent,
               size);
}

/* Reverse `find_variances`. */
static void reverse_variances(const linearisation_gradient *g) {
    const linearisation *l = g->l;
    const int m = l->sweep.f->output_size, own = l->sweep.f->own_size;
    const real on_typical = FAINT * mean_of(g->noise + own, m - own);
    for (int o = 0; o < m; o++) {
        const real grad = g->check.variances[o] + (o < own ? 0 : on_typical);
        ROW(g->omega, o)[o] += grad;
        for (int c = 1; c <= l->sweep.latent; c++) ROW(g->output, c)[o] += 2 * grad * ROW(l->output, c)[o];
    }
}

/* The weight is the larger of two products, each of a suspicion and of what some probes have found. */
static void reverse_doubt(const linearisation_gradient *g, real grad) {
    const linearisation *l = g->l;
    const check_gradient *c = &g->check;
    const int m = l->sweep.f->output_size;
    const dropping dropped = worst_dropping(&l->sweep);
    find_variances(l), clear(c->variances, m);
    const real share = worst_share(l, l->missed, l->variances), further = ramp(share, DOMINANT_SHARE);
    const real nonlinear = ramp(share, NONLINEAR_SHARE), first = greater(nonlinear, ramp(dropped.share, DROPPED_SHARE));
    const real by_further = further > 0 ? further * probe(l, 1, FURTHER_GROUPS) : 0;
    const int is_further = by_further > first * probe(l, 0, 1), groups = is_further ? FURTHER_GROUPS : 1;
    const real found = probe(l, is_further, groups);
    reverse_probe(g, is_further, groups, found, grad * (is_further ? further : first));
    if (!is_further && first > nonlinear) {
        reverse_dropping(&g->sweep, dropped, grad * found * ramp_slope(dropped.share, DROPPED_SHARE));
    } else {
        const real slope = is_further ? ramp_slope(share, DOMINANT_SHARE) : ramp_slope(share, NONLINEAR_SHARE);
        find_variances(l), worst_share(l, l->missed, l->variances);
        reverse_worst_share(g, l->missed, l->variances, share, grad * found * slope);
        for (int o = 0; o < m; o++) ROW(g->omega, o)[o] += c->part[o], c->variances[o] += c->total[o];
    }
    reverse_variances(g);
}
