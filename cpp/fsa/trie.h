// A tree of sequences, with one node for each of their prefixes.
#pragma once

#include <cstdint>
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
  int32_t find(int32_t node, int32_t symbol) const { return children_[place_of(node, symbol)]; }

  // The same, added if it is new.
  int32_t insert(int32_t node, int32_t symbol) {
    if (2 * nodes_.size() >= children_.size()) grow();
    int32_t& child = children_[place_of(node, symbol)];
    if (child == kNone) {
      nodes_.push_back({node, symbol});
      child = size() - 1;
    }
    return child;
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

  // Where the child is, or would go.
  size_t place_of(int32_t node, int32_t symbol) const {
    for (uint64_t hash = scramble(pair_key(node, symbol));; ++hash) {
      const size_t place = hash & (children_.size() - 1);
      const int32_t child = children_[place];
      if (child == kNone || (parent(child) == node && nodes_[child].symbol == symbol)) return place;
    }
  }

  void grow() {
    children_.assign(2 * children_.size(), kNone);
    for (int32_t node = 0; node < size(); ++node) {
      if (parent(node) != kNone) children_[place_of(parent(node), symbol(node))] = node;
    }
  }

  std::vector<Node> nodes_;
  // A hash table with open addressing. Pointers, as in a standard one, would miss the cache.
  std::vector<int32_t> children_ = std::vector<int32_t>(16, kNone);
};

}  // namespace asrloss
