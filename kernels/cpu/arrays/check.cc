#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/cpu/arrays/arrays.h"

namespace embedshard::kernels::cpu {
namespace {

// All of a check, or some rows of a matrix.
struct Piece {
  size_t index = 0;
  ArrayCheck check;
  Verdict verdict;
};

}  // namespace

std::vector<Verdict> Check(std::span<const ArrayCheck> checks, Workspace& workspace) {
  std::vector<Piece> pieces;
  int64_t work = 0;
  for (size_t i = 0; i < checks.size(); ++i) {
    const auto* const finite = std::get_if<FiniteCheck>(&checks[i]);
    if (finite == nullptr) {
      const auto* const ids = std::get_if<IdCheck>(&checks[i]);
      work += ids != nullptr ? ids->ids.size() : std::get<OffsetCheck>(checks[i]).offsets.size();
      pieces.push_back({i, checks[i], {}});
      continue;
    }
    const ConstMatrixView& matrix = finite->matrix;
    const int64_t step = std::max<int64_t>(4 * kTaskWork / std::max<int64_t>(matrix.cols, 1), 1);
    work += matrix.rows * matrix.cols / 4;
    for (int64_t row = 0; row < matrix.rows; row += step) {
      FiniteCheck piece = *finite;
      piece.matrix.data = matrix.Row(row);
      piece.matrix.rows = std::min(step, matrix.rows - row);
      pieces.push_back({i, piece, {}});
    }
  }
  workspace.executor.Run(std::ssize(pieces), work, [&](auto /*isa*/, int64_t i) {
    pieces[i].verdict = CheckOnHost(pieces[i].check);
  });

  std::vector<Verdict> verdicts(checks.size());
  for (Piece& piece : pieces) {
    Verdict& verdict = verdicts[piece.index];
    if (!verdict.status.ok()) continue;
    // A piece counts its rows from 0, so only the whole check can name the position.
    verdict =
        piece.verdict.status.ok() ? std::move(piece.verdict) : CheckOnHost(checks[piece.index]);
  }
  return verdicts;
}

}  // namespace embedshard::kernels::cpu
