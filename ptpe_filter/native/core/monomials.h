/* T R T' with each rho_ij^k expanded into monomials of the latent variables. It is linear in the number of sources.
 *
 * The monomials of one degree are listed by their highest variable c. Those with a given c are then the variable
 * times the first so many of the degree below.
 */

typedef struct {
    matrix levels[2];         /* the monomials of each source's direction, for two successive degrees */
    matrix weighted[3];       /* T a_k, and that times one and two variables */
    matrix sums, scaled_sums; /* for each monomial, its sum over the sources against T a_k */
} monomial_space;

static int monomial_count(int variables, int degree) {
    int64_t count = 1;
    for (int k = 1; k <= degree; k++) count = count * (variables + k - 1) / k;
    return (int)count;
}

INLINE int top_degree(const ptpe_function *f) { return f->unit_sources ? f->order + 2 : 2; }

static monomial_space carve_monomial_space(arena *a, const ptpe_function *f) {
    const int top = top_degree(f), most = monomial_count(f->latent, top);
    monomial_space w;
    for (int i = 0; i < 2; i++) { /* the top two degrees, which hold most monomials, are never stored */
        const int degree = top - 2 - (top + i) % 2;
        w.levels[i] = carve_matrix(a, degree > 1 ? monomial_count(f->latent, degree) : 0, f->unit_sources);
    }
    for (int i = 0; i < 3; i++) w.weighted[i] = carve_matrix(a, f->output_size, f->sources);
    w.sums = carve_matrix(a, most, f->output_size), w.scaled_sums = carve_matrix(a, most, f->output_size);
    return w;
}

/* How many monomials of this degree have `c` as their highest variable, from that number for c - 1. */
INLINE int next_run(int run, int degree, int c) { return run * (c + degree - 1) / c; }

/* Fill `sums` for the `run` monomials of a degree whose highest variable is `c`, from row `row` on. */
static void project_run(const sweep *s, const monomial_space *w, int degree, int c, int row, int run) {
    const int m = s->f->output_size, units = s->f->unit_sources, top = top_degree(s->f);
    const int count = degree == 2 ? s->f->sources : units;
    const real *variable = ROW(s->directions, c);
    if (degree < top - 1) {
        const matrix parents = degree == 2 ? s->directions : w->levels[1 - degree % 2];
        scale_rows(from(w->levels[degree % 2], row, 0), parents, variable, run, units);
    }
    scale_rows(w->weighted[1], w->weighted[0], variable, m, count);
    if (degree < top || degree == 2) {
        const matrix parents = degree == 2 ? s->directions : w->levels[1 - degree % 2];
        dot_rows(from(w->sums, row, 0), parents, w->weighted[1], run, count, m);
        return;
    }
    const matrix grandparents = degree == 3 ? s->directions : w->levels[degree % 2];
    for (int b = 0, rows = 1; b <= c; row += rows, b++, rows = next_run(rows, degree - 1, b)) {
        scale_rows(w->weighted[2], w->weighted[1], ROW(s->directions, b), m, count);
        dot_rows(from(w->sums, row, 0), grandparents, w->weighted[2], rows, count, m);
    }
}

/* Half of T R T'. */
static void sum_monomials(matrix half, const sweep *s, const monomial_space *w) {
    const int m = s->f->output_size;
    const real *ways = s->constants + s->f->monomials;
    scale_rows(w->weighted[0], s->slopes, s->lone, m, s->f->sources);
    dot_rows(half, s->slopes, w->weighted[0], m, s->f->sources, m);
    EACH_VECTOR(i, m) scale_gains(from(half, 0, i), from(half, 0, i), splat(R(0.5)), m, LANES);
    for (int degree = 2; degree <= top_degree(s->f); degree++) {
        const int count = degree == 2 ? s->f->sources : s->f->unit_sources;
        scale_rows(w->weighted[0], s->slopes, ROW(s->orders, degree - 2), m, count);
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
