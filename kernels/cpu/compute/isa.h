// What the runtime and the per-instruction-set objects share.
//
// Only plain structs belong here. An inline function would be compiled once per instruction set,
// and the linker could hand the AVX-512 copy to a machine that cannot run it.
#pragma once

#include <cstdint>

namespace lockstep {

using Index = std::int64_t;

// kInt4 and kAffine8 have zero points. kFp8 is E4M3, and only KV pages may be kE5M2.
enum class Format { kF32, kBF16, kF16, kInt8, kInt4, kAffine8, kFp8, kFp4, kE5M2 };
enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluTanh, kSigmoid, kRelu2 };

// These fix the order of sums: changing one makes a new version of the arithmetic.
constexpr Index kSumLanes = 16;     // running sums in a sum along a row, whatever a vector holds
constexpr Index kGroup = 32;        // values along K that share a quantization scale
constexpr Index kFp4Group = 16;     // the same for the activations that meet FP4 weights
constexpr Index kSpan = 128;        // absolute positions that attention reduces in one go
constexpr Index kVocabBlock = 128;  // logits that sampling summarises together

constexpr Index kMostHeadDim = 1 << 12;
constexpr Index kTileRows = 6;  // rows whose sums are held in registers together

struct Matrix {
  float* data;
  Index rows, cols, stride;
};

// A checkpoint's matrix. Strides are in elements.
struct Source {
  const void* data;
  Format format;
  Index rows, cols, row_stride, col_stride;
};

// A matrix that a checkpoint holds as integers, as `IntegerMatrix` in kernels/extensions.py.
struct Levels {
  const std::uint8_t* levels;
  const float *scales, *zeros;
  Index rows, cols, groups, group_size;
};

// As `ClampedSwiglu` in kernels/extensions.py. A limit of 0 is none.
struct Clamp {
  float alpha, limit;
};

// Where a compact panel's weights lie, and where the others are listed (products/compact.h).
struct Window {
  std::int32_t lowest, first_exception;
};

constexpr Index kCompactSteps = 16;  // the inputs of a compact matrix are a multiple of this

// A matrix that a checkpoint holds in FP8 or FP4, as `MinifloatMatrix` in kernels/extensions.py.
struct Codes {
  const std::uint8_t* codes;
  const void* scales;
  const float* factors;
  Index rows, row_bytes, groups;
};

// A packed matrix. A panel holds two vectors of outputs, contiguous along K. In a gated matrix
// these are the gate and the value of the same outputs.
struct Panels {
  char* data;
  const float* bias;          // null, or one for each column of each panel
  float* column_scales;       // likewise
  const std::int32_t* order;  // null, or the input that each step along K reads
  Format format;
  Activation activation;
  bool gated;
  Index outputs, inputs, count, panel_bytes;
  Index header_groups = 1;  // groups of integers in a row that share their scales and zeros
  Clamp clamp = {};         // replaces the activation of a gated matrix
  const Window* windows = nullptr;  // one for each panel, if 16-bit floats are held in 12 bits
  char* exceptions = nullptr;
  Index scaled_inputs = 0;  // inputs of a row in FP8 or FP4 that share a scale
};

struct Product {
  Panels weight;
  const char* x;  // f32 rows, or for integer weights the rows that `quantize_row` made
  Index x_stride_bytes;
  Matrix out;
  const std::int32_t *x_rows, *out_rows;  // null, or where each row of the product lies
  bool accumulate;                        // add to `out`
  // Strip `s` is the panels `s + i * gap` for `i < ways`, which run together. Each of a thread's
  // `ways` streams so stays sequential. Panels that are left over follow as strips of one.
  Index ways, gap;
};

struct Norm {
  const float* weight;  // null: the identity
  const float* bias;
  float eps;
  bool centered;
};

// Laid out [page][kv head][keys, values]. Values are [slot][dim]. Keys are
// [slot / key_tile][dim][slot % key_tile], so that one vector holds one dimension of many keys.
// Latent pages have only keys, with a `key_tile` of 1, and a value is the end of its key.
struct Pages {
  char* data;
  Format format;
  Index count, page_size, kv_heads, head_dim, key_tile;
  Index page_elements;  // from one page to the next, which in a narrowed cache leaves a gap
  Index value_dim;
  bool latent;
};

struct Token {
  const std::int32_t* pages;
  Index row, position;
  Index shared;  // leading positions that lie in the same pages as the previous token's
  Index ahead = 0;                       // positions after its own that it may see
  const std::int32_t* places = nullptr;  // on M-RoPE's axes, unless all three are its position
};

struct Attention {
  Matrix qkv, out;
  Pages cache;
  Index heads, window;
  float scale, softcap;  // a softcap of 0 is none
  Matrix cos, sin;       // no columns: no rotation
  bool interleaved;
  Norm q_norm, k_norm, v_norm;
  Index rotary_gap;
  float clip;                         // 0 is none
  const float *query_scales, *sinks;  // null, or one for each position and one for each head
  bool queries_only;
  bool sees_ahead = false;
  const std::int32_t* axes = nullptr;  // null, or the one that each rotary pair turns by
};

// Some neighbouring queries of a whole sequence, for one head. The job's cache is only a shape.
struct Bundle {
  Index first_row, rows;  // of the sequence
  Index first_query, queries, head;
  const float* bias;  // null, or the head's row of `SpanAttention.distance_bias`
  Index far;
};

// As `StateShape` in kernels/recurrence.py.
struct StateShape {
  Index groups, heads, key_dim, value_dim, taps;
};

// A record holds what one token brings to one group of a recurrent layer: Q and K, and from these
// offsets its heads' decays, gains and values. The scan replaces the values with its outputs.
struct RecordLayout {
  Index decays, gains, values, head_floats, floats;
};

struct Recurrence {
  StateShape shape;
  bool delta;  // or else Mamba2's rule
  Matrix x, out, filters;
  const float *filter_bias, *log_rate, *step_bias, *skip;  // the first and the last may be null
  float min_step, max_step;
  RecordLayout record;
};

// One sequence's work on `Isa::state_columns` columns of one head's matrix.
struct Strip {
  float* records;
  Index tokens, head, column;
  float* state;  // these columns in slot 0
  Index slot_floats, source;
  const std::int32_t* targets;
};

// Which tokens keep their weight `exp((x - max) / temperature)`.
struct Weighing {
  float max, temperature, min_logit, min_weight;
};

// The kernels of one instruction set. None of them starts a thread, allocates or checks.
struct Isa {
  const char* name;
  Index lanes, exception_bytes;

  Index (*panel_bytes)(Format, Index inputs, Index header_groups);
  void (*pack_panel)(const Source& weight, const Source* gate, const Panels&, Index panel);
  void (*pack_levels)(const Levels& weight, const Levels* gate, const Panels&, Index panel);
  // Chooses a plain panel's window and counts its exceptions. Gives -1 if a weight is no bf16.
  Index (*survey_panel)(const Panels& plain, Index panel, Window&);
  void (*compact_panel)(const Panels& plain, const Panels& compact, Index panel);
  void (*add_weight_row)(const Panels&, Index row, float scale, float* out);
  Index (*quantized_row_bytes)(const Panels&);
  void (*quantize_row)(const Panels&, const float* x, char* out);
  Index (*minifloat_panel_bytes)(const Panels&);
  void (*pack_codes)(const Codes& weight, const Codes* gate, const Panels&, Index panel);
  Index (*fp4_row_bytes)(const Panels&);
  void (*quantize_fp4_row)(const Panels&, const float* x, char* out);
  void (*multiply_minifloats)(const Product&, Index row, Index rows, Index strip, char* scratch);
  Index (*strip_ways)(const Panels&, Index rows);
  Index (*strip_scratch_bytes)(const Product&, Index rows);
  void (*multiply)(const Product&, Index row, Index rows, Index strip, char* scratch);

  void (*normalize)(const Norm&, const float* x, float* residual, float* out, Index width);
  void (*softcap)(float* x, Index width, float cap);
  void (*activate_row)(Activation, const float* x, const float* gate, float* out, Index width);
  void (*exp_row)(const float* x, float highest, float* out, Index width);  // exp(x - highest)

  Index (*partial_floats)(const Attention&);
  Index (*attention_scratch_bytes)(const Attention&, Index tokens);
  void (*store_token)(const Attention&, const Token&);
  void (*attend)(const Attention&, const Token*, Index tokens, Index kv_head,
                 const Token* next, char* scratch);
  void (*attend_span)(const Attention&, const Token&, Index kv_head, Index span, float* partials,
                      char* scratch);
  void (*merge_spans)(const Attention&, const Token&, Index kv_head, const float* partials,
                      Index spans, char* scratch);

  void (*prepare_row)(const Attention&, Index row, Index position);
  Index (*bundle_scratch_bytes)(const Attention&, Index queries);
  void (*attend_bundle)(const Attention&, const Bundle&, char* scratch);

  Index state_columns;
  // `history` has the convolution's input for each tap. The last is the token's own row of `x`.
  void (*prepare_record)(const Recurrence&, const float* const* history, Index group,
                         float* record);
  void (*scan_strip)(const Recurrence&, const Strip&, float* spare);  // room for a strip

  bool (*block_maxima)(const float* x, Index n, float* maxima);  // whether all of x is finite
  void (*weigh)(const float* x, Index n, const Weighing&, const float* maxima, float* weights,
                float* block_sums);
  Index (*count_greater)(const float* x, Index n, float value);

  float (*read_probe)(const char* data, Index bytes, Index streams);
  double (*fma_probe)(Index rounds, float* sink);  // the operations that it did
};

}  // namespace lockstep
