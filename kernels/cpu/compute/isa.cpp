// Every kernel, compiled once for each instruction set. LOCKSTEP_ISA names the set.
//
// All code here has internal linkage and calls nothing from the C++ library, so none of it can be
// merged with code for another set. The table at the end is the only symbol.
#include "compute/isa.h"

#include <type_traits>
#include <utility>

#if defined(LOCKSTEP_ISA_avx512) || defined(LOCKSTEP_ISA_avx2)
#include <immintrin.h>
#elif !defined(LOCKSTEP_ISA_portable)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

static_assert(__FLT_EVAL_METHOD__ % 16 == 0, "each operation must round to its own type");

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")
#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace lockstep {
namespace {

#if defined(LOCKSTEP_ISA_avx512)
#include "compute/simd/avx512.h"
#elif defined(LOCKSTEP_ISA_avx2)
#include "compute/simd/avx2.h"
#elif defined(LOCKSTEP_ISA_portable)
#include "compute/simd/portable.h"
#else
#include "compute/simd/neon.h"
#endif

// Each file builds on those before it.
// clang-format off
#include "compute/vector.h"
#include "compute/products/quantized.h"
#include "compute/products/rounding.h"
#include "compute/products/compact.h"
#include "compute/products/packing.h"
#include "compute/products/matmul.h"
#include "compute/products/minifloats.h"
#include "compute/rowwise.h"
#include "compute/mixers/kv_formats.h"
#include "compute/mixers/kv_store.h"
#include "compute/mixers/attention_tile.h"
#include "compute/mixers/attention_block.h"
#include "compute/mixers/attention.h"
#include "compute/mixers/spans.h"
#include "compute/mixers/recurrence.h"
#include "compute/probes.h"
// clang-format on

}  // namespace

namespace isas {

extern const Isa LOCKSTEP_ISA = {
    .name = NAME_OF(LOCKSTEP_ISA),
    .lanes = kLanes,
    .exception_bytes = sizeof(Exception),
    .panel_bytes = panel_bytes,
    .pack_panel = pack_panel,
    .pack_levels = pack_levels,
    .survey_panel = survey_panel,
    .compact_panel = compact_panel,
    .add_weight_row = add_weight_row,
    .quantized_row_bytes = quantized_row_bytes,
    .quantize_row = quantize_row,
    .minifloat_panel_bytes = minifloat_panel_bytes,
    .pack_codes = pack_codes,
    .fp4_row_bytes = fp4_row_bytes,
    .quantize_fp4_row = quantize_fp4_row,
    .multiply_minifloats = multiply_minifloats,
    .strip_ways = strip_ways,
    .strip_scratch_bytes = strip_scratch_bytes,
    .multiply = multiply,
    .normalize = normalize,
    .softcap = softcap,
    .activate_row = activate_row,
    .exp_row = exp_row,
    .partial_floats = partial_floats,
    .attention_scratch_bytes = attention_scratch_bytes,
    .store_token = store_token,
    .attend = attend,
    .attend_span = attend_span,
    .merge_spans = merge_spans,
    .prepare_row = prepare_row,
    .bundle_scratch_bytes = bundle_scratch_bytes,
    .attend_bundle = attend_bundle,
    .state_columns = kStateColumns,
    .prepare_record = prepare_record,
    .scan_strip = scan_strip,
    .block_maxima = block_maxima,
    .weigh = weigh,
    .count_greater = count_greater,
    .read_probe = read_probe,
    .fma_probe = fma_probe,
};

}  // namespace isas
}  // namespace lockstep
