/* The gradient of T R T', pair by pair of sources. A *strip* of sources gets its gradients from all the others, a chunk
 * of them at a time. `weighted` is 2 W throughout: see residual.h. */

#define PAIR_CHUNK 32

typedef struct {
    matrix rho, grads; /* (chunk, strip): the correlations, and twice the gradient against R */
} pair_tiles;

static pair_tiles carve_pair_tiles(arena *a) {
    pair_tiles tiles;
    tiles.rho = carve_matrix(a, PAIR_CHUNK, STRIP), tiles.grads = carve_matrix(a, PAIR_CHUNK, STRIP);
    return tiles;
}

INLINE void reverse_series_at(const sweep_gradient *g, pair_tiles tiles, int first, int count, int i, int at,
                              const int orders) {
    const sweep *s = g->s;
    vec own[MOST_TERMS], sums[MOST_TERMS];
    UNROLL for (int k = 0; k < orders; k++) own[k] = load(ROW(s->orders, k) + i), sums[k] = ZERO;
    for (int j = 0; j < count; j++) {
        const vec rho = load(ROW(tiles.rho, j) + at), grad = load(ROW(tiles.grads, j) + at), weight = grad * rho;
        vec power = ONE, series = ZERO, slope = ZERO;
        UNROLL for (int k = 0; k < orders; k++) {
            power *= rho;
            const vec other = ROW(s->orders, k)[first + j] * power, term = own[k] * other;
            sums[k] += weight * other, series += term, slope += R(k + 2) * term;
        }
        store(ROW(tiles.rho, j) + at, series * rho), store(ROW(tiles.grads, j) + at, grad * slope);
    }
    UNROLL for (int k = 0; k < orders; k++) add_at(ROW(g->orders, k) + i, sums[k], LANES);
}

/* For `count` sources from `first` on, which are all units or all products: add to the gradients against the strip's
 * orders, turn `rho` into R, and turn `grads` into twice the gradient against rho. */
static void reverse_mehler(const sweep_gradient *g, pair_tiles tiles, strip own, int first, int count) {
    const int orders = larger(own.first, first) < g->s->f->unit_sources ? g->s->top - 1 : 1;
    EACH_VECTOR(at, own.width) {
        if (orders == 1) reverse_series_at(g, tiles, first, count, own.first + at, at, 1);
        else if (orders == USUAL_TOP - 1) reverse_series_at(g, tiles, first, count, own.first + at, at, USUAL_TOP - 1);
        else reverse_series_at(g, tiles, first, count, own.first + at, at, orders);
    }
}

/* Add `grads` (count, strip) times the first `count` columns of some gains, and of their axes' if there are any, to the
 * gradient against the strip's directions. With axes, `complete_directions` finds the rest from those. */
static void add_to_directions(const sweep_gradient *g, strip own, matrix gains, matrix axes, matrix grads, int count) {
    const matrix to = from(g->directions, g->axes ? g->s->latent : 0, own.first);
    multiply(to, as_is(g->axes ? axes : gains), grads, g->axes ? g->axes : g->s->latent, count, own.width, 1);
}

/* A gain against a latent variable is that against the axes, times the input's factor. So is its gradient. */
static void complete_directions(const sweep_gradient *g) {
    const sweep *s = g->s;
    const matrix axes = from(g->directions, s->latent, 0);
    if (g->axes) multiply(g->directions, as_is(from(s->values, 1, 0)), axes, s->latent, g->axes, s->f->sources, 0);
}

static void reverse_pairs(const sweep_gradient *g, pair_tiles tiles, matrix weighted, strip own) {
    const sweep *s = g->s;
    const int m = s->f->output_size, i = own.first;
    for (int first = 0, count; first < s->f->sources; first += count) {
        const matrix directions = from(s->directions, 0, first);
        count = alike_sources(s->f, first, PAIR_CHUNK);
        multiply(tiles.rho, transposed(directions), from(s->directions, 0, i), count, s->latent, own.width, 0);
        multiply(tiles.grads, transposed(from(s->slopes, 0, first)), from(weighted, 0, i), count, m, own.width, 0);
        reverse_mehler(g, tiles, own, first, count);
        multiply(from(g->slopes, 0, i), as_is(from(weighted, 0, first)), tiles.rho, m, count, own.width, 1);
        add_to_directions(g, own, directions, from(g->axis_directions, 0, first), tiles.grads, count);
    }
}
