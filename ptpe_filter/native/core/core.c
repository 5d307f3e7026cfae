/* The whole core, as one translation unit.
 *
 * PTPE_FLOAT         1 for float, 0 for double
 * PTPE_VECTOR_BYTES  the width of a vector, or 0 for plain C99 without vectors
 * PTPE_KERNEL        the name of the table of entry points
 */
#include "ptpe.h"

#include "vector.h"

#include "special.h"

#include "matrix.h"

#include "pointwise.h"

#include "units.h"

#include "program.h"

#include "residual.h"

#include "linearise.h"

#include "filter.h"

#include "sequence.h"

const ptpe_kernel PTPE_KERNEL = {LANES,    sizeof(real), stage_work,     advance,
                                 job_work, run_job,      transform_work, transform};
