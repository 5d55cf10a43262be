// Small float32 matrix products for the C++ that TorchInductor generates.
//
// A product of a few microseconds costs several times that on its way through PyTorch's
// dispatcher and the BLAS library. The macros at the end put this kernel in front of both. It is
// chosen by shape alone, never by timing, so that runs stay repeatable.
// MACHIN_MAX_PRODUCT is the largest rows * columns * depth that it takes.

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>

namespace machin {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vec::size();
// The sums of one tile fill three quarters of the vector registers.
constexpr int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2;
constexpr int64_t PANEL = TILE_VECTORS * LANES;
// A panel of this depth fills half of a first-level cache.
constexpr int64_t SLICE = 4096 / PANEL;

struct Matrix {
  float* data = nullptr;
  int64_t rows = 1, columns = 1, row_step = 0, column_step = 0;

  float* at(int64_t row, int64_t column) const {
    return data + row * row_step + column * column_step;
  }

  Matrix block(int64_t row, int64_t height, int64_t column, int64_t width) const {
    return {at(row, column), height, width, row_step, column_step};
  }

  // False unless the tensor is float32. A vector is read as one row, repeated.
  bool read(AtenTensorHandle tensor) {
    int32_t type;
    int64_t rank, *sizes, *strides;
    aoti_torch_get_dtype(tensor, &type);
    aoti_torch_get_dim(tensor, &rank);
    if (type != aoti_torch_dtype_float32() || rank < 1 || rank > 2) return false;
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    columns = sizes[rank - 1];
    column_step = columns == 1 ? 1 : strides[rank - 1];
    rows = rank == 2 ? sizes[0] : 1;
    row_step = rows == 1 ? 0 : strides[0];
    return true;
  }
};

// out[ROWS, width] = start + a[ROWS, depth] * panel[depth, VECTORS * LANES]
template <int ROWS, int VECTORS>
__attribute__((noinline)) void tile(const Matrix& out, const Matrix& start, const Matrix& a,
                                    int64_t row, const float* panel) {
  const int64_t width = VECTORS > 1 ? LANES : out.columns;
  Vec sums[ROWS][VECTORS];
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v)
      sums[r][v] = Vec::loadu(start.at(row + r, 0) + v * LANES, width);
  const float* left = a.at(row, 0);
  const int64_t row_step = a.row_step, column_step = a.column_step;
  for (int64_t k = a.columns; k; --k, left += column_step, panel += VECTORS * LANES) {
    Vec right[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) right[v] = Vec::loadu(panel + v * LANES);
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; ++r) {
      const Vec factor(left[r * row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) sums[r][v] = at::vec::fmadd(factor, right[v], sums[r][v]);
    }
  }
  float* const target = out.at(row, 0);
  const int64_t target_step = out.row_step;
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) sums[r][v].store(target + r * target_step + v * LANES, width);
}

// Copies b into consecutive rows of WIDE numbers.
template <int64_t WIDE>
void pack(float* panel, const Matrix& b) {
  if (b.columns == WIDE && b.column_step == 1) {
    for (int64_t k = 0; k < b.rows; ++k)
      for (int64_t j = 0; j < WIDE; j += LANES) Vec::loadu(b.at(k, j)).store(panel + k * WIDE + j);
  } else if (b.columns == WIDE && b.row_step == 1 && b.rows % LANES == 0) {
    for (int64_t j = 0; j < WIDE; j += LANES)
      for (int64_t k = 0; k < b.rows; k += LANES)
        at::vec::transpose_mxn<float, LANES, LANES>(b.at(k, j), b.column_step, panel + k * WIDE + j,
                                                    WIDE);
  } else {
    std::fill(panel, panel + b.rows * WIDE, 0.f);
    for (int64_t k = 0; k < b.rows; ++k)
      for (int64_t j = 0; j < b.columns; ++j) panel[k * WIDE + j] = *b.at(k, j);
  }
}

// The product's `width` columns from `column`, a slice of the depth at a time.
template <int VECTORS>
void strip(const Matrix& whole, float* bias, const Matrix& a, const Matrix& b, int64_t column,
           int64_t width) {
  constexpr int64_t WIDE = VECTORS * LANES;
  alignas(64) float panel[SLICE * WIDE], zeros[WIDE] = {};
  const Matrix out = whole.block(0, whole.rows, column, width);
  Matrix start{bias ? bias + column : zeros, 1, width, 0, 1};
  for (int64_t k = 0; k < b.rows; k += SLICE, start = out) {
    const int64_t depth = std::min(SLICE, b.rows - k);
    const Matrix left = a.block(0, a.rows, k, depth);
    pack<WIDE>(panel, b.block(k, depth, column, width));
    int64_t row = 0;
    for (; row + TILE_ROWS <= a.rows; row += TILE_ROWS)
      tile<TILE_ROWS, VECTORS>(out, start, left, row, panel);
    for (; row + 4 <= a.rows; row += 4) tile<4, VECTORS>(out, start, left, row, panel);
    for (; row < a.rows; ++row) tile<1, VECTORS>(out, start, left, row, panel);
  }
}

// For few rows or columns, where copying b into panels would cost more than the product.
inline void dots(const Matrix& out, const float* bias, const Matrix& a, const Matrix& b) {
  const int64_t depth = a.columns;
  for (int64_t row = 0; row < a.rows; ++row)
    for (int64_t column = 0; column < b.columns; ++column) {
      const float *left = a.at(row, 0), *right = b.at(0, column);
      Vec sum(0.f);
      for (int64_t k = 0; k < depth; k += LANES) {
        const int64_t count = std::min(LANES, depth - k);
        sum = at::vec::fmadd(Vec::loadu(left + k, count), Vec::loadu(right + k, count), sum);
      }
      const auto add = [](Vec& x, Vec& y) { return x + y; };
      *out.at(row, column) = at::vec::vec_reduce_all<float>(add, sum) + (bias ? bias[column] : 0.f);
    }
}

#if defined(CPU_CAPABILITY_AVX2)
// After a ReLU, half or more of an activation and of its gradient is zero. Skipping those terms
// leaves each sum, and its order, as it was, so the choice may depend on the data. With AVX-512 a
// panel that keeps the processor busy would not fit the first-level cache.
constexpr int64_t SQUARE = 64, SPARSE_ROWS = 256, SPARSE_VECTORS = SQUARE / LANES;

// Whether at most 5/8 of a sample is not zero. A term costs about 1.4 times as much as in `tile`.
inline bool mostly_zero(const Matrix& a) {
  int count = 0;
  for (int64_t i = 0; i < 128; ++i) count += *a.at(i * 37 % a.rows, i * a.columns / 128) != 0.f;
  return count <= 80;
}

// out[rows, SQUARE] = start + left[rows, SQUARE] * panel[SQUARE, SQUARE], for the terms in `masks`
__attribute__((noinline)) inline void sparse_tile(const Matrix out, const Matrix start,
                                                  const float* left, const uint64_t* masks,
                                                  const float* panel) {
  for (int64_t row = 0; row < out.rows; ++row, left += SQUARE) {
    Vec sums[SPARSE_VECTORS];
#pragma GCC unroll 8
    for (int v = 0; v < SPARSE_VECTORS; ++v) sums[v] = Vec::loadu(start.at(row, 0) + v * LANES);
    for (int64_t j = 0; j < SQUARE; j += 16) __builtin_prefetch(out.at(row + 1, j));
    for (uint64_t mask = masks[row]; mask; mask &= mask - 1) {
      const int64_t k = __builtin_ctzll(mask);
      const Vec factor(left[k]);
      const float* right = panel + k * SQUARE;
#pragma GCC unroll 8
      for (int v = 0; v < SPARSE_VECTORS; ++v)
        sums[v] = at::vec::fmadd(factor, Vec::loadu(right + v * LANES), sums[v]);
    }
#pragma GCC unroll 8
    for (int v = 0; v < SPARSE_VECTORS; ++v) sums[v].store(out.at(row, 0) + v * LANES);
  }
}

// The product's whole blocks of SQUARE columns, if that pays. Returns how many columns it did.
inline int64_t sparse(const Matrix& out, float* bias, const Matrix& a, const Matrix& b) {
  const int64_t columns = b.columns / SQUARE * SQUARE;
  if (columns < 2 * SQUARE || a.rows < 32 || a.columns < SQUARE || !mostly_zero(a)) return 0;
  alignas(64) float left[SPARSE_ROWS * SQUARE], panel[SQUARE * SQUARE], zeros[SQUARE] = {};
  uint64_t masks[SPARSE_ROWS];
  for (int64_t row = 0; row < a.rows; row += SPARSE_ROWS)
    for (int64_t k = 0; k < b.rows; k += SQUARE) {
      const int64_t height = std::min(SPARSE_ROWS, a.rows - row);
      const int64_t depth = std::min(SQUARE, b.rows - k);
      pack<SQUARE>(left, a.block(row, height, k, depth));
      for (int64_t r = 0; r < height; ++r) {
        uint64_t zero = 0;
        for (int64_t j = 0; j < SQUARE; j += LANES)
          zero |= uint64_t(Vec::loadu(left + r * SQUARE + j).zero_mask()) << j;
        masks[r] = ~zero;
      }
      for (int64_t column = 0; column < columns; column += SQUARE) {
        const Matrix part = out.block(row, height, column, SQUARE);
        const Matrix first{bias ? bias + column : zeros, 1, SQUARE, 0, 1};
        pack<SQUARE>(panel, b.block(k, depth, column, SQUARE));
        sparse_tile(part, k ? part : first, left, masks, panel);
      }
    }
  return columns;
}
#else
inline int64_t sparse(const Matrix&, float*, const Matrix&, const Matrix&) { return 0; }
#endif

// False if the product is left to PyTorch.
__attribute__((noinline)) inline bool product(AtenTensorHandle out_tensor,
                                              AtenTensorHandle bias_tensor,
                                              AtenTensorHandle a_tensor,
                                              AtenTensorHandle b_tensor) {
  Matrix out, bias, a, b;
  if (!out.read(out_tensor) || !a.read(a_tensor) || !b.read(b_tensor)) return false;
  const int64_t size = a.rows * a.columns * b.columns;
  if (size == 0 || size > MACHIN_MAX_PRODUCT || out.column_step != 1) return false;
  if (bias_tensor && !(bias.read(bias_tensor) && bias.row_step == 0 && bias.column_step == 1 &&
                       bias.columns == b.columns))
    return false;
  if (a.column_step == 1 && b.row_step == 1 && a.columns >= LANES &&
      std::min(a.rows, b.columns) <= 4) {
    dots(out, bias.data, a, b);
    return true;
  }
  int64_t column = sparse(out, bias.data, a, b);
  for (; column + PANEL <= b.columns; column += PANEL)
    strip<TILE_VECTORS>(out, bias.data, a, b, column, PANEL);
  for (; column < b.columns; column += LANES)
    strip<1>(out, bias.data, a, b, column, std::min(LANES, b.columns - column));
  return true;
}

inline AOTITorchError mm(AtenTensorHandle out, AtenTensorHandle a, AtenTensorHandle b) {
  return product(out, nullptr, a, b) ? AOTI_TORCH_SUCCESS : aoti_torch_cpu_mm_out(out, a, b);
}

inline AOTITorchError addmm(AtenTensorHandle out, AtenTensorHandle bias, AtenTensorHandle a,
                            AtenTensorHandle b, double beta, double alpha) {
  if (beta == 1 && alpha == 1 && product(out, bias, a, b)) return AOTI_TORCH_SUCCESS;
  return aoti_torch_cpu_addmm_out(out, bias, a, b, beta, alpha);
}

}  // namespace machin

#define aoti_torch_cpu_mm_out machin::mm
#define aoti_torch_cpu_addmm_out machin::addmm

#endif
