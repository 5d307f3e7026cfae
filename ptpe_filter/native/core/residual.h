/* The residual covariance Omega = T R T', with R_ij the sum over k of a_k^i a_k^j rho_ij^k. R is never stored.
 * There are three ways to this sum: by pairs of sources, by pairs of cells, and by monomials. native/residual_plan.py
 * picks the cheapest. */

#define PANEL (2 * LANES) /* sources and taps are padded to this */

#include "pairs.h"

#include "cells.h"

#include "panels.h"

#include "monomials.h"

typedef struct {
    panel_space panels;
    monomial_space monomials;
    real *room; /* a number for each tap */
} residual_space;

/* Whether there are monomials for every order. Products stop at order 2. */
INLINE int is_by_monomials(const ptpe_function *f) {
    return f->monomial_degree == (f->unit_sources ? f->order + 2 : 2);
}

static void carve_residual_space(residual_space *r, arena *a, const ptpe_function *f) {
    r->room = carve_reals(a, (size_t)has_cells(f), (size_t)f->tap_columns);
    if (f->monomial_degree) r->monomials = carve_monomial_space(a, f);
    if (!is_by_monomials(f)) carve_panel_space(&r->panels, a, f);
}

static void residual_covariance(matrix omega, const sweep *s, const residual_space *r) {
    if (is_by_monomials(s->f)) sum_monomials(omega, s, &r->monomials, s->lone, s->f->monomial_degree);
    else sum_panels(omega, s, &r->panels, r->room);
}
