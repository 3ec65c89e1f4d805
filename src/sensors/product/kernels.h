// The boundary between the check of products and a back end's kernels.
#pragma once

#include "backend/backend.h"
#include "sensors/matmul/terms.h"
#include "sensors/product/problem.h"

namespace aegis {

/// Everything the verifier must know to run a call again. Its pointers only give the alignment.
struct ProductTicket : Terms {
  AEGIS_HD ProductTicket() { is_product = true; }

  const ProductOperator* op = nullptr;
  /// The addend never overlaps the output here.
  ProductProblem problem;
  bool in_place = false;
  bool fast_accumulation = false;
};

/// The body of a letter: the worst tile of one call.
struct ProductFlag {
  ProductTicket ticket;
  Tile tile;
  BlockSums sums;
  double score = 0;
  uint32_t flagged_tiles = 0;
  uint32_t judged_tiles = 0;
};

struct TileRecord {
  BlockSums sums;
  double score = 0;
  bool exists = false;
};

struct ProductJob {
  ProductTicket ticket;
  Weights row_weights;
  Weights col_weights;
  Outbox outbox;
  /// If set, it gets the sums of the first tile, and nothing is posted.
  BlockSums* inspection = nullptr;
  /// In a CUDA graph: whether to check this time, and with which weights.
  Draw* draw = nullptr;
  /// Scratch memory: each band's weighted sums over its lines, a record for each tile, and a word
  /// that says whether any record needs a second look.
  void* band_sums = nullptr;
  TileRecord* records = nullptr;
  uint32_t* remarkable = nullptr;
};

class ProductKernels {
 public:
  ProductKernels() = default;
  ProductKernels(const ProductKernels&) = delete;
  ProductKernels& operator=(const ProductKernels&) = delete;
  virtual ~ProductKernels() = default;

  /// The scratch memory that the sums of one band take, which is a multiple of 8.
  [[nodiscard]] virtual size_t band_bytes(const ProductProblem& problem) const = 0;
  /// Scores every tile, and posts the worst with its evidence if it is flagged.
  virtual void run(const ProductJob& job, Stream stream) = 0;
  /// Copies values and scales between two factors of one shape.
  virtual void copy(const Factor& to, const Factor& from, Stream stream) = 0;

  /// Runs the ticket's problem, with scratch memory from the host.
  void check(const ProductTicket& ticket, Backend& backend, Host& host,
             BlockSums* inspection = nullptr, Draw* draw = nullptr);
};

std::unique_ptr<ProductKernels> make_product_kernels(Device device);
std::unique_ptr<ProductKernels> make_cpu_product_kernels();
std::unique_ptr<ProductKernels> make_cuda_product_kernels(int index);

}  // namespace aegis
