// Topologies: how a sequence of tokens may spread over frames.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "fsa/acceptor.h"
#include "fsa/graph.h"
#include "fsa/transcript.h"

namespace asrloss {

// Standard CTC on one token sequence, which has a kernel of its own and needs no arcs.
struct CtcChain {
  std::vector<int32_t> columns;  // as in Graph
  std::vector<int32_t> slots;    // each token's place in `columns`, then the blank's

  static CtcChain of(std::vector<int32_t> tokens, int32_t blank);

  int32_t length() const { return static_cast<int32_t>(slots.size()) - 1; }
  int32_t fewest_frames() const;
  Graph to_graph() const;
};

using AnyGraph = std::variant<Graph, CtcChain>;

struct Topology {
  enum class Kind : uint8_t {
    kStandard,  // optional blanks, compulsory between equal neighbours
    kModified,  // optional blanks
    kSelfless,  // as standard, but a token takes exactly one frame
    kMinimal,   // as modified, but a token takes exactly one frame
    kChain,     // no blank; one column for a token's first frame and one for the rest
    kAsg,  // no blank; a move from column j to i takes parameter (1 + i) C + j, a start in i, i
  };

  Kind kind = Kind::kStandard;
  std::vector<int32_t> ranks;  // for each id, its place among the tokens, or kNone
  int32_t blank = kNone;
  AsgLabels asg;
  int32_t num_columns = 0;
  // Whether a token's columns depend on the token before it. The classes of `with_left_context`
  // then take the place of the tokens, and their columns step over the blank's.
  bool biphones = false;
  std::vector<int32_t> tokens = {};  // for each rank, its id

  bool is_token(int64_t id) const;
  // Throws std::invalid_argument, naming the value and the reason, unless `id` is a token.
  void check_token(int64_t id) const;
  void check_tokens(const Acceptor& acceptor) const;

  // Whether the numerator of a single token sequence is a CtcChain.
  bool gives_chains(const Acceptor* grammar) const {
    return kind == Kind::kStandard && !biphones && grammar == nullptr;
  }
  // The alignments of a top-sorted, epsilon-free transcript, weighted by `grammar` if not null.
  AnyGraph numerator(const Acceptor& transcript, const Acceptor* grammar) const;
  // The alignments of all that `grammar` accepts; of every sequence if it is null.
  Graph denominator(const Acceptor* grammar) const;
};

}  // namespace asrloss
