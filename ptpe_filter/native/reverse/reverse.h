/* The whole reverse pass, for core.c to include. Each header reverses the one of the same name in core/, and uses only
 * those above it.
 *
 * A *gradient* here is always that of one loss, against whatever it is named for, and in that thing's own layout. In
 * comments, x~ is the gradient against x. Those against symmetric matrices are symmetric.
 */
#include "ptpe_reverse.h"

/* Numbers and matrices */
#include "matrix.h"

#include "factors.h"

/* From a linearisation back to the Program's input and weights */
#include "pointwise.h"

#include "units.h"

#include "program.h"

#include "backward.h"

#include "forward.h"

#include "residual.h"

#include "linearise.h"

#include "check.h"

#include "sampling.h"

/* From the Gaussian after a stage back to the one before it */
#include "gaussian.h"

#include "bounds.h"

#include "innovate.h"

#include "linearise_stage.h"

#include "substeps.h"

#include "advance.h"

/* The entry points */
#include "sequence.h"

#include "transform.h"

static const ptpe_reverse REVERSE = {
    .record_size = record_size,
    .job_work = recorded_job_work,
    .run = run_recorded_job,
    .moments_work = reverse_moments_work,
    .moments = reverse_moments,
};
