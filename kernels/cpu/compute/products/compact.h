// 16-bit panels in 12 bits a weight, with no bit lost.
//
// The high byte of a bf16 holds its sign and all but the last bit of its exponent. Nearly all of a
// panel's weights have one of eight neighbouring exponents there, which are the panel's window. So
// a nibble stands for the high byte: the sign, and a place in the window.
//
// A block is four steps along K: a vector of nibbles, then two of low bytes, each for two steps.
// Where two steps have a weight outside the window, their high bytes are an `Exception`.
#pragma once

struct Compact {};

using Octets = std::uint8_t __attribute__((vector_size(sizeof(Vec))));

constexpr Index kBlockBytes = 3 * sizeof(Vec);
constexpr int kWindow = 8;

INLINE Index compact_bytes(Index steps) { return steps / 4 * kBlockBytes; }

// A panel lists its exceptions in order, and ends the list with one whose step is -1.
struct Exception {
  std::int32_t step;
  std::uint8_t high[sizeof(Vec)];
};

// Bytes are interleaved within each 16, which every instruction set does in one instruction.
template <int kHalf, int... kByte>
INLINE Octets interleave(Octets low, Octets high, std::integer_sequence<int, kByte...>) {
  return __builtin_shufflevector(
      low, high, (kByte / 16 * 16 + kHalf * 8 + kByte % 16 / 2 + kByte % 2 * sizeof(Vec))...);
}

// The inverse: the low or the high bytes of two steps.
template <int kHigh, int... kByte>
INLINE Octets separate(Octets first, Octets second, std::integer_sequence<int, kByte...>) {
  return __builtin_shufflevector(
      first, second, (kByte / 16 * 16 + kByte % 8 * 2 + kHigh + kByte / 8 % 2 * sizeof(Vec))...);
}

constexpr auto kEachByte = std::make_integer_sequence<int, sizeof(Vec)>();

INLINE const Exception* exceptions_of(const Panels& w, Index panel) {
  return (const Exception*)w.exceptions + w.windows[panel].first_exception;
}

// The high byte that each nibble stands for.
INLINE Ints table_of(const Panels& w, Index panel) {
  Octets places;
  for (Index i = 0; i < Index(sizeof(Vec)); ++i) places[i] = i % kWindow + i / kWindow % 2 * 128;
  return (Ints)(places + std::uint8_t(w.windows[panel].lowest));
}

// Gives steps `k` and `k + 1` of a panel as BF16 lays them out. They lie `i` steps into `blocks`.
// A panel must be read in order, since `next` follows its exceptions.
INLINE void read_steps(const char* blocks, Index i, Index k, const Ints& table, const Masks& masks,
                       const Exception*& next, Bits* steps) {
  const char* block = blocks + compact_bytes(i);
  const Index half = i / 2 % 2;
  const Bits nibbles = read<Bits>(block) >> (4 * half) & masks.nibbles;
  Octets high = (Octets)look_up_window(table, (Ints)nibbles);
  if (__builtin_expect(next->step == std::int32_t(k), 0)) high = read<Octets>(next++->high);
  const Octets low = read<Octets>(block + (1 + half) * sizeof(Vec));
  steps[0] = (Bits)interleave<0>(low, high, kEachByte);
  steps[1] = (Bits)interleave<1>(low, high, kEachByte);
}

// One step of a plain panel as BF16 lays it out. `lost` gathers the bits that a bf16 cannot hold.
template <class T>
INLINE Octets as_bf16(const char* panel, Index k, Bits& lost) {
  if (std::is_same_v<T, BF16>) return read<Octets>(panel + k * sizeof(Vec));
  Vec w[2];
  T::load_pair(panel + k * sizeof(Vec), w);
  lost |= ((Bits)w[0] | (Bits)w[1]) & 0xffff;
  return (Octets)((Bits)w[0] >> 16 | (Bits)w[1]);
}

INLINE bool any(Bits bits) {
  return fold(bits, [](Bits a, Bits b) { return a | b; }) != 0;
}

// Each high byte's place in the window, which is `kWindow` or more for a byte outside it.
INLINE Octets places_of(Octets high, Window window) {
  return (high & 127) - std::uint8_t(window.lowest);
}

INLINE bool any_outside(Octets places) { return any((Bits)(places & std::uint8_t(-kWindow))); }

// The window that holds the most of a sample. The sample misses the rarest weights at either end,
// so the middle one of several that hold as many is taken.
template <class T>
int choose_window(const char* panel, Index inputs) {
  constexpr Index kSampleSteps = 1024 / kLanes;
  int counts[128] = {};
  Bits lost = {};
  for (Index k = 0; k < inputs; k += ceil_div(inputs, kSampleSteps)) {
    const Octets step = as_bf16<T>(panel, k, lost) & 127;
    UNROLL for (Index i = 1; i < Index(sizeof(Vec)); i += 2)++ counts[step[i]];
  }
  int most = -1, first = 0, last = 0;
  for (int lowest = 0; lowest <= 128 - kWindow; ++lowest) {
    int held = 0;
    for (int i = 0; i < kWindow; ++i) held += counts[lowest + i];
    if (held > most) most = held, first = last = lowest;
    if (held == most && lowest == last + 1) last = lowest;
  }
  return (first + last) / 2;
}

template <class T>
Index survey_panel_of(const Panels& w, const char* panel, Window& window) {
  window.lowest = choose_window<T>(panel, w.inputs);
  Index exceptions = 0;
  Bits lost = {};
  for (Index k = 0; k < w.inputs; k += 2) {
    fetch(panel + k * sizeof(Vec) + w.panel_bytes);
    const Octets first = as_bf16<T>(panel, k, lost), second = as_bf16<T>(panel, k + 1, lost);
    exceptions += any_outside(places_of(separate<1>(first, second, kEachByte), window));
  }
  return any(lost) ? -1 : exceptions;
}

Index survey_panel(const Panels& w, Index panel, Window& window) {
  const char* from = w.data + panel * w.panel_bytes;
  return w.format == Format::kF16 ? survey_panel_of<F16>(w, from, window)
                                  : survey_panel_of<BF16>(w, from, window);
}

// `to` may overlap `from`, if it does not lie after it.
template <class T>
void compact_panel_of(const Panels& w, Window window, const char* from, char* to) {
  Exception* exception = (Exception*)w.exceptions + window.first_exception;
  Bits lost = {};
  for (Index k = 0; k < w.inputs; k += 4, to += kBlockBytes) {
    Octets low[2];
    Bits nibbles = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      const Index step = k + 2 * half;
      fetch(from + step * sizeof(Vec) + 2048);
      const Octets first = as_bf16<T>(from, step, lost), second = as_bf16<T>(from, step + 1, lost);
      const Octets high = separate<1>(first, second, kEachByte), places = places_of(high, window);
      if (any_outside(places)) {
        exception->step = std::int32_t(step);
        write(exception++->high, high);
      }
      nibbles |= (((Bits)places & 0x07070707) | ((Bits)high >> 4 & 0x08080808)) << (4 * half);
      low[half] = separate<0>(first, second, kEachByte);
    }
    write(to, nibbles), write(to + sizeof(Vec), low[0]), write(to + 2 * sizeof(Vec), low[1]);
  }
  exception->step = -1;
}

void compact_panel(const Panels& plain, const Panels& w, Index panel) {
  const char* from = plain.data + panel * plain.panel_bytes;
  char* to = w.data + panel * w.panel_bytes;
  w.format == Format::kF16 ? compact_panel_of<F16>(w, w.windows[panel], from, to)
                           : compact_panel_of<BF16>(w, w.windows[panel], from, to);
}

void add_compact_row(const Panels& w, Index panel, Index column, float scale, float* out) {
  const char* data = w.data + panel * w.panel_bytes;
  const Exception* next = exceptions_of(w, panel);
  const Ints table = table_of(w, panel);
  for (Index first = 0; first < w.inputs; first += kLanes) {
    Bits steps[kLanes], row;
    UNROLL for (Index i = 0; i < kLanes; i += 2) {
      read_steps(data + compact_bytes(first), i, first + i, table, {}, next, steps + i);
    }
    for (Index i = 0; i < kLanes; ++i) row[i] = steps[i][column % kLanes];
    Vec pair[2];
    BF16::widen_pair(row, pair);
    write(out + first, load(out + first) + pair[column / kLanes] * scale);
  }
}
