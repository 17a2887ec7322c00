// A tree of sequences, with one node for each of their prefixes.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "fsa/acceptor.h"
#include "fsa/hash.h"

namespace asrloss {

// Nodes are numbered after their parents. The first `roots` have kNone for a parent and a symbol.
class Trie {
 public:
  explicit Trie(int32_t roots = 1) : nodes_(roots, {kNone, kNone}) {}

  int32_t size() const { return static_cast<int32_t>(nodes_.size()); }
  int32_t parent(int32_t node) const { return nodes_[node].parent; }
  int32_t symbol(int32_t node) const { return nodes_[node].symbol; }

  // The child of `node` by `symbol`, or kNone.
  int32_t find(int32_t node, int32_t symbol) const {
    const auto child = children_.find(pair_key(node, symbol));
    return child == children_.end() ? kNone : child->second;
  }

  // The same, added if it is new.
  int32_t insert(int32_t node, int32_t symbol) {
    const auto [child, is_new] = children_.try_emplace(pair_key(node, symbol), size());
    if (is_new) nodes_.push_back({node, symbol});
    return child->second;
  }

  template <class Iterator>
  int32_t insert(int32_t node, Iterator symbol, const Iterator& end) {
    for (; symbol != end; ++symbol) node = insert(node, *symbol);
    return node;
  }

 private:
  struct Node {
    int32_t parent;
    int32_t symbol;
  };

  std::vector<Node> nodes_;
  std::unordered_map<uint64_t, int32_t> children_;
};

}  // namespace asrloss
