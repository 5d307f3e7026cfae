/* The residual covariance Omega = T R T', with R_ij the sum over k of a_k^i a_k^j rho_ij^k. R is never stored.
 *
 * There are two ways to the same sum. Over pairs of sources, it costs the square of their number. With rho_ij^k
 * expanded into monomials of the latent variables it is linear in the sources, but only few variables are affordable.
 */

#define PANEL (2 * LANES) /* columns of R at a time; sources are padded to this */
#define PAIR_ROWS (LANES > 1 ? 4 : 2)
#define CHUNK 64 /* rows of R between products with T */

typedef struct {
    matrix tile, partial, across; /* by pairs: part of R, T R and the transpose of T */
    matrix weighted, powers;      /* by monomials: T a_k for each k, and a monomial of each degree */
    real *projection;
    int by_monomials;
} residual_space;

static int monomials_are_cheaper(const ptpe_function *f) {
    const double units = f->unit_sources, all = f->sources, m = f->output_size;
    double count = f->latent, by_monomials = 0;
    for (int k = 2; k <= f->order + 2; k++) {
        count *= (double)(f->latent + k - 1) / k;
        by_monomials += count * ((k == 2 ? all : units) / LANES * (1.5 + 1.25 * m) + m * (8 + m / LANES) + 30);
    }
    return by_monomials < (all * all * (f->latent + m + 4) + units * units * 2 * f->order) / (2 * LANES);
}

static residual_space carve_residual_space(arena *a, const ptpe_function *f) {
    const int m = f->output_size, by_monomials = monomials_are_cheaper(f), by_pairs = !by_monomials;
    residual_space r;
    r.by_monomials = by_monomials;
    r.tile = carve_matrix(a, by_pairs * CHUNK, PANEL);
    r.partial = carve_matrix(a, m, f->sources);
    r.across = carve_matrix(a, f->sources, m);
    r.weighted = carve_matrix(a, by_monomials * (f->order + 1) * m, f->sources);
    r.powers = carve_matrix(a, by_monomials * (f->order + 2), f->sources);
    r.projection = carve_reals(a, 1, (size_t)m + 4);
    return r;
}

/* Rows `i` to `i + PAIR_ROWS` of the panel of R that starts at column `j`, from the first `orders` orders. */
INLINE void pair_block(matrix tile, const sweep *s, int i, int j, const int orders) {
    vec rho[PAIR_ROWS][2], sum[PAIR_ROWS][2];
    UNROLL for (int p = 0; p < 2 * PAIR_ROWS; p++) rho[p / 2][p % 2] = sum[p / 2][p % 2] = ZERO;
    for (int c = 0; c < s->latent; c++) {
        const real *direction = ROW(s->directions, c);
        const vec right[2] = {load(direction + j), load(direction + j + LANES)};
        UNROLL for (int p = 0; p < 2 * PAIR_ROWS; p++) rho[p / 2][p % 2] += direction[i + p / 2] * right[p % 2];
    }
    UNROLL for (int k = orders - 1; k >= 0; k--) {
        const real *a = ROW(s->orders, k);
        const vec right[2] = {load(a + j), load(a + j + LANES)};
        UNROLL for (int p = 0; p < 2 * PAIR_ROWS; p++) {
            vec term = a[i + p / 2] * right[p % 2];
            sum[p / 2][p % 2] = k == orders - 1 ? term : sum[p / 2][p % 2] * rho[p / 2][p % 2] + term;
        }
    }
    UNROLL for (int p = 0; p < 2 * PAIR_ROWS; p++) {
        vec value = sum[p / 2][p % 2] * (rho[p / 2][p % 2] * rho[p / 2][p % 2]);
        store(ROW(tile, p / 2) + p % 2 * LANES, i >= j ? R(0.5) * value : value);
    }
}

/* Add T U to `partial`, for U the upper half of the symmetric R. */
static void sum_pairs(const sweep *s, const residual_space *r) {
    for (int j = 0; j < s->f->sources; j += PANEL) {
        const int orders = j < s->f->unit_sources ? s->top - 1 : 1; /* products stop at order 2 */
        for (int start = 0; start < j + PANEL; start += CHUNK) {
            const int count = smaller(CHUNK, j + PANEL - start);
            for (int i = 0; i < count; i += PAIR_ROWS) {
                if (orders == 1) pair_block(from(r->tile, i, 0), s, start + i, j, 1);
                else if (orders == USUAL_TOP - 1) pair_block(from(r->tile, i, 0), s, start + i, j, USUAL_TOP - 1);
                else pair_block(from(r->tile, i, 0), s, start + i, j, orders);
            }
            multiply(from(r->partial, 0, j), as_is(from(s->slopes, 0, start)), r->tile, s->f->output_size, count, PANEL, 1);
        }
    }
}

/* Multiply `parent` by `factor`, keep the product at `child` if given, and project it on `rows` rows of `weighted`. */
INLINE void project(real *projection, matrix weighted, const real *parent, const real *factor, real *child, int count,
                    const int rows) {
    vec sums[4][2];
    UNROLL for (int p = 0; p < 2 * rows; p++) sums[p / 2][p % 2] = ZERO;
    for (int i = 0; i < count; i += PANEL) {
        UNROLL for (int half = 0; half < 2; half++) {
            const int at = i + half * LANES;
            vec monomial = load(parent + at) * load(factor + at);
            if (child) store(child + at, monomial);
            UNROLL for (int o = 0; o < rows; o++) sums[o][half] += monomial * load(ROW(weighted, o) + at);
        }
    }
    UNROLL for (int o = 0; o < rows; o++) projection[o] = lane_sum(sums[o][0] + sums[o][1]);
}

/* Add to `half` the terms of every monomial that extends `parent`, whose last `repeats` factors are variable `last`.
 * `ways` counts the orders in which the parent's factors can be taken. */
static void sum_monomials(matrix half, const sweep *s, const residual_space *r, const real *parent, int degree,
                          int last, int repeats, real ways) {
    const int m = s->f->output_size, count = degree == 2 ? s->f->sources : s->f->unit_sources;
    const int deeper = degree < s->top && s->f->unit_sources;
    for (int c = last; c < s->latent; c++) {
        const int run = c == last ? repeats + 1 : 1;
        const real weight = ways * R(degree) / R(run), *factor = ROW(s->directions, c);
        real *child = ROW(r->powers, degree - 2);
        for (int o = 0; o < m; o += 4) {
            matrix weighted = from(r->weighted, (degree - 2) * m + o, 0);
            real *to = r->projection + o, *keep = deeper && !o ? child : NULL;
            if (m - o == 1) project(to, weighted, parent, factor, keep, count, 1);
            else if (m - o == 2) project(to, weighted, parent, factor, keep, count, 2);
            else if (m - o == 3) project(to, weighted, parent, factor, keep, count, 3);
            else project(to, weighted, parent, factor, keep, count, 4);
        }
        for (int o = 0; o < m; o++) {
            const real scaled = R(0.5) * weight * r->projection[o];
            for (int p = 0; p < m; p++) ROW(half, o)[p] += scaled * r->projection[p];
        }
        if (deeper) sum_monomials(half, s, r, child, degree + 1, c, run, weight);
    }
}

static void residual_covariance(matrix omega, const sweep *s, const residual_space *r) {
    const int m = s->f->output_size, sources = s->f->sources;
    for (int o = 0; o < m; o++) {
        const real *slope = ROW(s->slopes, o);
        EACH_VECTOR(i, sources) store(ROW(r->partial, o) + i, R(0.5) * load(slope + i) * load(s->lone + i));
    }
    if (!r->by_monomials) sum_pairs(s, r);
    if (m <= LANES) {
        for (int o = 0; o < m; o++) {
            for (int p = 0; p < m; p++) {
                vec sum = ZERO;
                EACH_VECTOR(i, sources) sum += load(ROW(r->partial, o) + i) * load(ROW(s->slopes, p) + i);
                ROW(omega, o)[p] = lane_sum(sum);
            }
        }
    } else {
        for (int i = 0; i < sources; i++) {
            for (int o = 0; o < m; o++) ROW(r->across, i)[o] = ROW(s->slopes, o)[i];
        }
        multiply(omega, as_is(r->partial), r->across, m, sources, m, 0);
    }
    if (r->by_monomials) {
        for (int k = 0; k < s->top - 1; k++) {
            for (int o = 0; o < m; o++) {
                EACH_VECTOR(i, k ? s->f->unit_sources : sources) {
                    store(ROW(r->weighted, k * m + o) + i, load(ROW(s->slopes, o) + i) * load(ROW(s->orders, k) + i));
                }
            }
        }
        for (int c = 0; c < s->latent; c++) sum_monomials(omega, s, r, ROW(s->directions, c), 2, c, 1, 1);
    }
    for (int o = 0; o < m; o++) {
        for (int p = 0; p <= o; p++) ROW(omega, o)[p] = ROW(omega, p)[o] = ROW(omega, o)[p] + ROW(omega, p)[o];
    }
}
