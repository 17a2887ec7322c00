// Bindings for the graphs of cpp/criteria. The caller has checked that labels are tokens.
#include "cpu/graph_batch.h"
#include "criteria/durations.h"
#include "criteria/edits.h"
#include "criteria/pieces.h"
#include "criteria/rewrite.h"
#include "criteria/stars.h"
#include "criteria/windows.h"
#include "fsa/transcript.h"
#include "python/bindings.h"
#include "python/targets.h"

namespace asrloss::python {
namespace {

using cpu::GraphBatch;
using criteria::Durations;
using criteria::Pieces;
using Graphs = std::shared_ptr<GraphBatch>;
using Sequences = std::vector<std::vector<int32_t>>;

template <class Result, class Build>
std::vector<Result> for_each_lattice(const Lattices& lattices, int threads, const Build& build) {
  return build_each<Result>(kTarget, lattices.size(), threads,
                            [&](int64_t n) { return build(lattices[n]); });
}

template <class Build>
Graphs graph_for_each(const Lattices& lattices, int threads, const Build& build) {
  return std::make_shared<GraphBatch>(for_each_lattice<AnyGraph>(lattices, threads, build));
}

void bind_stars(py::module_& module) {
  module.attr("WORD_START") = criteria::kWordStart;
  module.attr("ANY_WORD") = criteria::kAnyWord;
  module.def("distinct_tokens", [](const Lattices& lattices, int threads) {
    return for_each_lattice<std::vector<int32_t>>(lattices, threads, criteria::distinct_tokens);
  });
  module.def("stc_graphs", [](const Lattices& lattices, int32_t blank, int32_t star, bool two_steps,
                              int threads) {
    return graph_for_each(lattices, threads, [&](const Acceptor& transcript) {
      Graph graph = criteria::stc_graph(transcript, blank, star);
      return two_steps ? criteria::in_two_steps(graph) : std::move(graph);
    });
  });
  module.def("otc_graphs",
             [](const Lattices& lattices, int32_t blank, int32_t star, double self_loop_weight,
                double bypass_weight, bool marks_words, bool two_steps, int threads) {
               return graph_for_each(lattices, threads, [&](const Acceptor& transcript) {
                 Graph graph = criteria::otc_graph(
                     transcript, {blank, star, self_loop_weight, bypass_weight, marks_words});
                 return two_steps ? criteria::in_two_steps(graph) : std::move(graph);
               });
             });
}

void bind_pieces(py::module_& module) {
  py::enum_<Pieces::Blank>(module, "PieceBlank")
      .value("none", Pieces::Blank::kAbsent)
      .value("optional", Pieces::Blank::kOptional)
      .value("forced", Pieces::Blank::kForced);
  module.def("frame_grammar", [](const Array<int32_t>& rows, int32_t num_states) {
    return Acceptor::from_k2(range(rows), num_states, 1, true, 0);
  });
  module.def(
      "within_frame_grammar",
      [](const GraphBatch& shared, const Acceptor& columns) {
        if (!shared.is_shared()) throw std::invalid_argument("the graph must be a shared one");
        return std::make_shared<GraphBatch>(
            criteria::intersect(std::get<Graph>(shared[0]), columns));
      },
      py::call_guard<py::gil_scoped_release>());
  py::class_<Pieces>(module, "Pieces")
      .def(py::init<const Sequences&, Pieces::Blank>())
      .def("numerators",  // and for each, where its splits are stuck
           [](const Pieces& pieces, const Lattices& lattices, bool repeats,
              const Acceptor* transitions, bool as_units, int threads) {
             std::vector<int32_t> stuck(lattices.size());
             auto graphs = build_each<AnyGraph>(kTarget, lattices.size(), threads, [&](int64_t n) {
               const Pieces::Splits splits = pieces.split(lattices[n]);
               stuck[n] = splits.stuck;
               return pieces.align(splits.pieces, repeats, transitions, as_units);
             });
             return std::pair(std::make_shared<GraphBatch>(std::move(graphs)), stuck);
           })
      .def(
          "any_sequence",
          [](const Pieces& pieces, bool repeats, const Acceptor* transitions, bool as_units) {
            return std::make_shared<GraphBatch>(
                pieces.align(pieces.any_sequence(), repeats, transitions, as_units));
          },
          py::call_guard<py::gil_scoped_release>());
}

void bind_durations(py::module_& module) {
  py::class_<Durations>(module, "Durations")
      .def(py::init<std::vector<int32_t>, int32_t>())
      .def("numerators",
           [](const Durations& model, const Lattices& lattices, bool frame_labels, int threads) {
             return graph_for_each(lattices, threads, [&](const Acceptor& labels) {
               return frame_labels ? model.runs(labels) : model.segmentations(labels, true, kNone);
             });
           })
      .def(
          "any_sequence",
          [](const Durations& model, bool repeats, int32_t continues) {
            return std::make_shared<GraphBatch>(
                model.segmentations(Acceptor::loop(model.tokens), repeats, continues));
          },
          py::call_guard<py::gil_scoped_release>());
}

// The graph, and the number of its parameters.
std::pair<Graphs, int32_t> window_graph(const std::vector<int32_t>& units, int32_t blank,
                                        bool blank_optional, bool spike, bool learns) {
  Graph graph = criteria::window_graph(units, {blank, blank_optional, spike, learns});
  const int32_t num_parameters = graph.num_parameters;
  return {std::make_shared<GraphBatch>(std::move(graph)), num_parameters};
}

Sequences edit_distances(const Lattices& references, const std::vector<Sequences>& hypotheses,
                         int32_t ignored, int threads) {
  return build_each<std::vector<int32_t>>(kTarget, references.size(), threads, [&](int64_t n) {
    const Acceptor reference = references[n];
    std::vector<int32_t> distances;
    for (const std::vector<int32_t>& hypothesis : hypotheses.at(n)) {
      distances.push_back(criteria::edit_distance(reference, hypothesis, ignored));
    }
    return distances;
  });
}

std::vector<criteria::Pairing> align_edits(const std::vector<Word>& reference,
                                           std::vector<int32_t> hypothesis, int32_t ignored) {
  const py::gil_scoped_release release;
  return criteria::align_edits(concatenate(reference), std::move(hypothesis), ignored);
}

}  // namespace

void bind_criteria(py::module_& module) {
  // Without conversion, since the view would outlive a converted copy.
  py::class_<Lattices>(module, "Lattices")
      .def(py::init<const Array<int32_t>&, const Array<double>&, const Array<int64_t>&>(),
           py::arg().noconvert(), py::arg().noconvert(), py::arg().noconvert(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>(), py::keep_alive<1, 4>());
  bind_stars(module);
  bind_pieces(module);
  bind_durations(module);
  module.def("window_graph", window_graph);
  module.def("edit_distances", edit_distances);
  module.def("align_edits", align_edits);
}

}  // namespace asrloss::python
