"""Arrays, pytrees, linear algebra and tables for display. Nothing here knows any physics."""

from jaxtyping import Bool, Float, Int, Shaped

from jaxunfold._core.arrays import (
    TINY,
    Array,
    ArrayLike,
    Scalar,
    as_floats,
    as_numbers,
    assembled,
    constant,
    is_traced,
    memoized,
    name_bins,
    ratio,
    replace,
    require_x64,
    to_host,
    unlabelled,
    xp,
)
from jaxunfold._core.compiling import compiled, fingerprint, is_staging, jit_for_users, jitted, refuse_fork
from jaxunfold._core.display import Displayed, Rows, bin_label, html_table, per_bin_table, rounded
from jaxunfold._core.indexes import aligned, holds_intervals, in_bin_order, in_name_order, is_pandas, text_labels
from jaxunfold._core.linalg import (
    ROUNDING,
    add_diagonal,
    cholesky,
    diagonal,
    diagonal_of,
    finite_part,
    for_flat_priors,
    greatest,
    in_any_lane,
    inverse_and_logdet,
    inverse_forms,
    outer,
    sandwich,
    square_root,
    symmetric_power,
    symmetric_root,
    times,
    weigh,
)
from jaxunfold._core.objective import (
    Domain,
    Expansion,
    Inequalities,
    Memory,
    Objective,
    Operator,
    damped,
    formed,
    hessian_diagonal,
)
from jaxunfold._core.padding import Extra, call_padded, resized, room_for
from jaxunfold._core.progress import Progress
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import (
    Matrix,
    Sparse,
    add_at,
    along_last_axis,
    band_of,
    banded_gram,
    dense,
    entrywise,
    folded,
    sparse_diagonal,
    transform_covariance,
)
from jaxunfold._core.units import convert, split_unit, type_name
from jaxunfold.errors import InputError, UnfoldingWarning, warn
