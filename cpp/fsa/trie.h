// A tree of sequences, with one node for each of their prefixes.
#pragma once

#include <cstdint>

#include "fsa/acceptor.h"
#include "fsa/hash.h"
#include "fsa/numbering.h"

namespace asrloss {

// Nodes are numbered after their parents. The first `roots` have kNone for a parent and a symbol.
class Trie {
 public:
  explicit Trie(int32_t roots = 1) {
    for (int32_t root = 0; root < roots; ++root) insert(kNone, root);
  }

  int32_t size() const { return nodes_.size(); }
  int32_t parent(int32_t node) const { return static_cast<int32_t>(nodes_[node] >> 32U); }
  int32_t symbol(int32_t node) const {
    return parent(node) == kNone ? kNone : static_cast<int32_t>(nodes_[node]);
  }

  // The child of `node` by `symbol`, or kNone.
  int32_t find(int32_t node, int32_t symbol) const { return nodes_.find(pair_key(node, symbol)); }

  // The same, added if it is new.
  int32_t insert(int32_t node, int32_t symbol) { return nodes_.number(pair_key(node, symbol)); }

  template <class Iterator>
  int32_t insert(int32_t node, Iterator symbol, const Iterator& end) {
    for (; symbol != end; ++symbol) node = insert(node, *symbol);
    return node;
  }

 private:
  Numbering<uint64_t> nodes_;  // by parent and symbol
};

}  // namespace asrloss
