// From a checkpoint's matrix to panels, and from panels back to one row.
#pragma once

Index panel_bytes(Format format, Index inputs, Index header_groups) {
  if (!is_integer(format)) return inputs * kPanelWidth * (format == Format::kF32 ? 4 : 2);
  const Index groups = ceil_div(inputs, kGroup);
  return with_integer_format(format, [&](auto f) {
    return ceil_div(groups, header_groups) * f.kHeaderBytes + groups * f.kGroupBytes;
  });
}

INLINE Index source_row(bool gated, Index panel, Index column) {
  return gated ? panel * kLanes + column % kLanes : panel * kPanelWidth + column;
}

// Copies kGroup 16-bit values from each of `from` to out[step][slot]. They move in pairs.
INLINE void transpose_halves(const char* const (&from)[kPanelWidth], char* out) {
  for (Index at = 0; at < 2 * kGroup; at += sizeof(Vec)) {
    Bits pairs[2][kLanes];
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      UNROLL for (int i = 0; i < kLanes; ++i) pairs[odd][i] = read<Bits>(from[2 * i + odd] + at);
      transpose_square(pairs[odd]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i, out += 2 * sizeof(Vec)) {
      write(out, (pairs[0][i] & 0xffff) | pairs[1][i] << 16);
      write(out + sizeof(Vec), pairs[0][i] >> 16 | (pairs[1][i] & 0xffff0000));
    }
  }
}

// Copies steps [first, first + count) of a panel to out[step][slot(column)]. Columns past the
// matrix's end are left as they are.
template <class Element, class Slot>
INLINE void transpose(const Source& weight, const Source* gate, Index panel, Index first,
                      Index count, Slot slot, Element* out) {
  const bool dense = weight.col_stride == 1 && (!gate || gate->col_stride == 1);
  const bool whole = count == kGroup && source_row(gate, panel, kPanelWidth - 1) < weight.rows;
  if (sizeof(Element) == 2 && dense && whole) {
    const char* from[kPanelWidth];
    UNROLL for (Index column = 0; column < kPanelWidth; ++column) {
      const Source& source = gate && column < kLanes ? *gate : weight;
      const Index at = source_row(gate, panel, column) * source.row_stride + first;
      from[slot(column)] = (const char*)source.data + 2 * at;
      fetch(from[slot(column)] + 256);
    }
    return transpose_halves(from, (char*)out);
  }
  for (Index column = 0; column < kPanelWidth; ++column) {
    const Source& source = gate && column < kLanes ? *gate : weight;
    const Index row = source_row(gate, panel, column);
    if (row >= source.rows) continue;
    const Index stride = source.col_stride;
    const char* from = (const char*)source.data;
    from += (row * source.row_stride + first * stride) * Index(sizeof(Element));
    Element* to = out + slot(column);
    _Pragma("GCC unroll 8") for (Index k = 0; k < count; ++k) {
      to[k * kPanelWidth] = read<Element>(from + k * stride * Index(sizeof(Element)));
    }
  }
}

template <class From>
void pack_panel_from(const Source& weight, const Source* gate, const Panels& w, Index panel) {
  using Element = typename From::Element;
  char* out = w.data + panel * w.panel_bytes;
  for (Index first = 0; first < w.inputs; first += kGroup) {
    const Index count = min(kGroup, w.inputs - first);
    if (!is_integer(w.format)) {
      const auto slot = [](Index column) { return From::pair_slot(column); };
      transpose(weight, gate, panel, first, count, slot, (Element*)out + first * kPanelWidth);
      continue;
    }
    Element raw[kGroup * kPanelWidth] = {};
    transpose(weight, gate, panel, first, count, [](Index column) { return column; }, raw);
    FloatGroup values;
    for (Index i = 0; i < 2 * kGroup; ++i) values[i / 2][i % 2] = From::load(raw + i * kLanes);
    w.format == Format::kInt8 ? quantize_int8(values, out + header_offset<Int8>(w, first))
                              : quantize_int4(values, out + header_offset<Int4>(w, first));
  }
}

// The panel must be zeroed beforehand.
void pack_panel(const Source& weight, const Source* gate, const Panels& w, Index panel) {
  with_float_format(weight.format, [&](auto format) {
    pack_panel_from<decltype(format)>(weight, gate, w, panel);
  });
}

// The power of two that takes the largest of a row's scales to the top of f16's range. Every f16
// or bf16 scale within 2^28 of that one is then held exactly.
INLINE float common_factor(const float* scales, Index count) {
  std::int32_t exponent = 15 << 23;
  for (Index i = 0; i < count; ++i) {
    exponent = larger(exponent, read<std::int32_t>(scales + i) & 0x7f800000);
  }
  exponent -= 14 << 23;
  return read<float>(&exponent);
}

template <class T>
void pack_levels_as(const Levels& weight, const Levels* gate, const Panels& w, Index panel) {
  float* factors = w.column_scales + panel * kPanelWidth;
  char* out = w.data + panel * w.panel_bytes;
  for (Index first = 0; first < w.inputs; first += kGroup) {
    char *group = out + group_offset<T>(w, first), *halves = out + header_offset<T>(w, first);
    float header[2][kPanelWidth] = {};
    for (Index column = 0; column < kPanelWidth; ++column) {
      const Levels& source = gate && column < kLanes ? *gate : weight;
      const Index row = source_row(gate, panel, column), at = row * source.groups;
      if (row >= source.rows) continue;
      if (first == 0) factors[column] = common_factor(source.scales + at, source.groups);
      header[0][column] = source.scales[at + first / source.group_size] / factors[column];
      header[1][column] = source.zeros[at + first / source.group_size] + T::kLevelShift;
      const std::uint8_t* levels = source.levels + row * source.cols + first;
      std::uint8_t padded[kGroup] = {};
      if (first + kGroup > w.inputs) {
        levels = (std::uint8_t*)__builtin_memcpy(padded, levels, w.inputs - first);
      }
      T::store_levels(group, column, levels);
    }
    for (Index i = 0; i < 4; ++i) {
      F16::store(halves + i * kLanes * 2, load(header[i / 2] + i % 2 * kLanes));
    }
  }
}

void pack_levels(const Levels& weight, const Levels* gate, const Panels& w, Index panel) {
  w.format == Format::kInt4 ? pack_levels_as<Int4>(weight, gate, w, panel)
                            : pack_levels_as<Affine8>(weight, gate, w, panel);
}

template <class T>
void add_float_row(const char* panel, Index column, Index inputs, float scale, float* out) {
  const auto* from = (const typename T::Element*)panel + T::pair_slot(column);
  for (Index first = 0; first < inputs; first += kLanes) {
    const Index n = min(kLanes, inputs - first);
    typename T::Element raw[kLanes] = {};
    for (Index i = 0; i < n; ++i) raw[i] = from[(first + i) * kPanelWidth];
    store_up_to(out + first, n, load_up_to(out + first, n) + T::load(raw) * scale);
  }
}

template <class T>
void add_integer_row(const Panels& w, const char* panel, Index column, float scale, float* out) {
  for (Index first = 0; first < w.inputs; first += kGroup) {
    const char* group = panel + group_offset<T>(w, first);
    Vec scales[2], zeros[2];
    T::load_header(panel + header_offset<T>(w, first), scales, zeros);
    const float step = scales[column / kLanes][column % kLanes];
    const float zero = zeros[column / kLanes][column % kLanes];
    for (Index k = 0; k < min(kGroup, w.inputs - first); ++k) {
      out[first + k] += step * (float(T::stored(group, column, k)) - zero) * scale;
    }
  }
}

void add_weight_row(const Panels& w, Index row, float scale, float* out) {
  const char* panel = w.data + row / kPanelWidth * w.panel_bytes;
  const Index column = row % kPanelWidth;
  if (w.windows) return add_compact_row(w, row / kPanelWidth, column, scale, out);
  if (is_integer(w.format)) {
    return with_integer_format(w.format, [&](auto format) {
      add_integer_row<decltype(format)>(w, panel, column, scale, out);
    });
  }
  with_float_format(w.format, [&](auto format) {
    add_float_row<decltype(format)>(panel, column, w.inputs, scale, out);
  });
}
