/* From the gradient against Omega = T (R + diag(lone)) T' to those against T and the sources, which it adds to.
 *
 * With W = Omega~ T, the gradient against R is T' W, and that against T is 2 W (R + diag(lone)). As in the forward
 * direction, R is taken by pairs of sources, by cells or by monomials, and is never stored.
 */

#define STRIP (4 * LANES)

/* Up to STRIP sources that are taken together: all units, or all products. */
typedef struct {
    int first, width;
} strip;

/* How many sources from number i on are of one kind, up to `most`. */
INLINE int alike_sources(const ptpe_function *f, int i, int most) {
    return smaller(most, (i < f->unit_sources ? f->unit_sources : f->sources) - i);
}

#include "pairs.h"

#include "cells.h"

#include "monomials.h"

typedef struct {
    matrix weighted; /* 2 W */
    pair_tiles tiles;
    cell_gradient cells;
    monomial_gradient monomials;
} residual_gradient;

/* `cells` are those that the function has in the forward direction, or NULL. */
static void carve_residual_gradient(residual_gradient *r, arena *a, const ptpe_function *f, const ptpe_cells *cells) {
    r->weighted = carve_matrix(a, f->output_size, f->sources), r->tiles = carve_pair_tiles(a), r->cells.cells = NULL;
    if (cells) carve_cell_gradient(&r->cells, a, f, cells);
    if (is_by_monomials(f)) carve_monomial_gradient(&r->monomials, a, f);
}

/* Monomials are of the latent variables alone, so a sweep with axes goes by pairs. */
static void reverse_residual(const sweep_gradient *g, const residual_gradient *r, const residual_space *forward,
                             matrix omega_grad) {
    const sweep *s = g->s;
    const ptpe_function *f = s->f;
    const int m = f->output_size;
    multiply(r->weighted, as_is(omega_grad), s->slopes, m, m, f->sources, 0);
    EACH_VECTOR(i, f->sources) {
        const matrix weighted = from(r->weighted, 0, i);
        add_at(g->lone + i, column_dots(from(s->slopes, 0, i), weighted, m), LANES);
        scale_gains(weighted, weighted, splat(2), m, LANES);
        for (int o = 0; o < m; o++) add_at(ROW(g->slopes, o) + i, load(s->lone + i) * load(ROW(weighted, o)), LANES);
    }
    const int by_monomials = is_by_monomials(f) && !g->axes;
    if (by_monomials) find_derivatives(s, &forward->monomials, r->monomials.derivatives, omega_grad);
    else if (r->cells.cells) begin_cells(g, &r->cells, omega_grad);
    for (strip own = {0, 0}; own.first < f->sources; own.first += own.width) {
        own.width = alike_sources(f, own.first, STRIP);
        if (by_monomials) reverse_monomials(g, &r->monomials, own);
        else if (r->cells.cells) reverse_cells(g, &r->cells, r->tiles, own);
        else reverse_pairs(g, r->tiles, r->weighted, own);
    }
    complete_directions(g);
}
