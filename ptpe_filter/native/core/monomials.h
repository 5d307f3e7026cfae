/* T R T' with each rho_ij^k expanded into monomials of the latent variables. It is linear in the number of sources.
 *
 * The monomials of one degree are listed by their highest variable c. Those with a given c are then the variable
 * times the first so many of the degree below.
 */

typedef struct {
    matrix levels[2];         /* the monomials of each source's direction, for two successive degrees */
    real *pair;               /* the product of two variables */
    matrix weighted;          /* T a_k */
    matrix sums, scaled_sums; /* for each monomial, its sum over the sources against `weighted` */
} monomial_space;

static double monomial_count(int variables, int degree) {
    double count = 1;
    for (int k = 1; k <= degree; k++) count = count * (variables + k - 1) / k;
    return count;
}

INLINE int top_degree(const ptpe_function *f) { return f->unit_sources ? f->order + 2 : 2; }

static monomial_space carve_monomial_space(arena *a, const ptpe_function *f) {
    const int top = top_degree(f), most = (int)monomial_count(f->latent, top);
    monomial_space w;
    for (int i = 0; i < 2; i++) { /* the top two degrees, which hold most monomials, are never stored */
        const int degree = top - 2 - (top + i) % 2;
        w.levels[i] = carve_matrix(a, degree > 1 ? (int)monomial_count(f->latent, degree) : 0, f->unit_sources);
    }
    w.pair = carve_reals(a, 1, (size_t)f->unit_sources), w.weighted = carve_matrix(a, f->output_size, f->sources);
    w.sums = carve_matrix(a, most, f->output_size), w.scaled_sums = carve_matrix(a, most, f->output_size);
    return w;
}

/* sums[p][o] = the sum over `count` sources of parents[p] * variable * weighted[o]. */
INLINE void project_tile(matrix sums, matrix parents, const real *variable, matrix weighted, int count, const int rows,
                         const int outputs) {
    vec totals[4][4];
    UNROLL for (int i = 0; i < rows * outputs; i++) totals[i / outputs][i % outputs] = ZERO;
    EACH_VECTOR(at, count) {
        vec monomials[4];
        UNROLL for (int p = 0; p < rows; p++) monomials[p] = load(ROW(parents, p) + at) * load(variable + at);
        UNROLL for (int o = 0; o < outputs; o++) {
            const vec weight = load(ROW(weighted, o) + at);
            UNROLL for (int p = 0; p < rows; p++) totals[p][o] += monomials[p] * weight;
        }
    }
    UNROLL for (int p = 0; p < rows; p++) {
        if (outputs == 4) four_lane_sums(ROW(sums, p), totals[p]);
        else UNROLL for (int o = 0; o < outputs; o++) ROW(sums, p)[o] = lane_sum(totals[p][o]);
    }
}

INLINE void project_rows(matrix sums, matrix parents, const real *variable, matrix weighted, int count, int rows,
                         const int outputs) {
    const int most = TILE_SUMS >= 4 * outputs ? 4 : 2;
    int p = 0;
    for (; p + most <= rows; p += most)
        project_tile(from(sums, p, 0), from(parents, p, 0), variable, weighted, count, most, outputs);
    for (; p + 2 <= rows; p += 2)
        project_tile(from(sums, p, 0), from(parents, p, 0), variable, weighted, count, 2, outputs);
    if (p < rows) project_tile(from(sums, p, 0), from(parents, p, 0), variable, weighted, count, 1, outputs);
}

static void project(matrix sums, matrix parents, const real *variable, matrix weighted, int count, int rows, int m) {
    for (int o = 0; o < m; o += 4) {
        const matrix to = from(sums, 0, o), weights = from(weighted, o, 0);
        if (m - o == 1) project_rows(to, parents, variable, weights, count, rows, 1);
        else if (m - o == 2) project_rows(to, parents, variable, weights, count, rows, 2);
        else if (m - o == 3) project_rows(to, parents, variable, weights, count, rows, 3);
        else project_rows(to, parents, variable, weights, count, rows, 4);
    }
}

static void multiply_rows(real *to, const real *a, const real *b, int count) {
    EACH_VECTOR(i, count) store(to + i, load(a + i) * load(b + i));
}

/* How many monomials of this degree have `c` as their highest variable, from that number for c - 1. */
INLINE int next_run(int run, int degree, int c) { return run * (c + degree - 1) / c; }

/* Fill `sums` for the `run` monomials of a degree whose highest variable is `c`, from row `row` on. */
static void project_run(const sweep *s, const monomial_space *w, int degree, int c, int row, int run) {
    const int m = s->f->output_size, units = s->f->unit_sources, top = top_degree(s->f);
    const real *variable = ROW(s->directions, c);
    if (degree < top || degree == 2) {
        const matrix parents = degree == 2 ? s->directions : w->levels[1 - degree % 2];
        project(from(w->sums, row, 0), parents, variable, w->weighted, degree == 2 ? s->f->sources : units, run, m);
        for (int p = 0; degree < top - 1 && p < run; p++) {
            multiply_rows(ROW(w->levels[degree % 2], row + p), ROW(parents, p), variable, units);
        }
        return;
    }
    const matrix grandparents = degree == 3 ? s->directions : w->levels[degree % 2];
    for (int b = 0, rows = 1; b <= c; row += rows, b++, rows = next_run(rows, degree - 1, b)) {
        multiply_rows(w->pair, ROW(s->directions, b), variable, units);
        project(from(w->sums, row, 0), grandparents, w->pair, w->weighted, units, rows, m);
    }
}

/* Add half of T R T' to `half`. */
static void sum_monomials(matrix half, const sweep *s, const monomial_space *w) {
    const int m = s->f->output_size;
    const real *ways = s->constants + s->f->monomials;
    for (int degree = 2; degree <= top_degree(s->f); degree++) {
        const int count = degree == 2 ? s->f->sources : s->f->unit_sources;
        for (int o = 0; o < m; o++)
            multiply_rows(ROW(w->weighted, o), ROW(s->slopes, o), ROW(s->orders, degree - 2), count);
        int row = 0;
        for (int c = 0, run = 1; c < s->latent; row += run, c++, run = next_run(run, degree, c)) {
            project_run(s, w, degree, c, row, run);
        }
        EACH_VECTOR(i, m) {
            for (int p = 0; p < row; p++)
                store(ROW(w->scaled_sums, p) + i, R(0.5) * ways[p] * load(ROW(w->sums, p) + i));
        }
        multiply(half, transposed(w->sums), w->scaled_sums, m, row, m, 1);
        ways += row;
    }
}
