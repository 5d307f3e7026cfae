/* The residual covariance Omega = T R T', with R_ij the sum over k of a_k^i a_k^j rho_ij^k. R is never stored.
 * Of the two ways to this sum, packing.py picks the cheaper one. */
#include "pairs.h"

#include "monomials.h"

typedef struct {
    matrix partial; /* T times half of R */
    pair_space pairs;
    monomial_space monomials;
    int by_monomials;
} residual_space;

static void carve_residual_space(residual_space *r, arena *a, const ptpe_function *f) {
    r->by_monomials = f->monomials >= 0;
    r->partial = carve_matrix(a, f->output_size, f->sources), r->pairs = carve_pair_space(a, f);
    if (r->by_monomials) r->monomials = carve_monomial_space(a, f);
}

static void residual_covariance(matrix omega, const sweep *s, const residual_space *r) {
    const int m = s->f->output_size, sparse = list_entries(s, &r->pairs);
    for (int o = 0; o < m; o++) {
        const real *slope = ROW(s->slopes, o), *lone = s->lone;
        real *partial = ROW(r->partial, o);
        EACH_VECTOR(i, s->f->sources) store(partial + i, R(0.5) * load(slope + i) * load(lone + i));
    }
    if (!r->by_monomials) sum_pairs(r->partial, s, &r->pairs, sparse);
    close_with_slopes(omega, r->partial, s, &r->pairs, sparse);
    if (r->by_monomials) sum_monomials(omega, s, &r->monomials);
    for (int o = 0; o < m; o++) {
        for (int p = 0; p <= o; p++) ROW(omega, o)[p] = ROW(omega, p)[o] = ROW(omega, o)[p] + ROW(omega, p)[o];
    }
}
