// The Python face of the corpus parser, the encoder and the shard writer: see megatron_ara/_shards.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <system_error>

#include "shards/records.h"
#include "shards/writer.h"

namespace py = pybind11;
using namespace shards;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

namespace {

const char* name_of(Fault fault) {
  constexpr const char* kNames[] = {"",         "not_utf8", "not_json",   "not_object", "trailing",
                                    "too_deep", "no_text",  "not_string", "surrogate"};
  return kNames[int(fault)];
}

template <typename Test, typename Make>
py::list select(const Records& records, Test test, Make make) {
  py::list chosen;
  for (const Record& record : records.all)
    if (test(record)) chosen.append(make(record));
  return chosen;
}

void bind_records(py::module_& module) {
  module.def("count_lines", &count_lines, WithoutGil());
  py::class_<Records>(module, "Records")
      .def(py::init([](std::string_view block, std::string_view text_key, double held_out) {
        py::gil_scoped_release released;
        return Records(block, text_key, held_out);
      }))
      .def("__len__", [](const Records& records) { return records.all.size(); })
      .def("texts",
           [](const Records& records, bool held_out) {
             return select(
                 records, [&](const Record& r) { return !r.text.empty() && r.held_out == held_out; },
                 [](const Record& r) { return py::str(r.text); });
           })
      .def("good",
           [](const Records& records) {
             return select(
                 records, [](const Record& r) { return r.fault == Fault::none; },
                 [](const Record& r) {
                   return py::make_tuple(r.line, r.begin, r.end, r.value_begin, r.value_end, py::str(r.text));
                 });
           })
      .def("bad", [](const Records& records) {
        return select(
            records, [](const Record& r) { return r.fault != Fault::none; },
            [](const Record& r) { return py::make_tuple(r.line, r.begin, r.end, name_of(r.fault)); });
      });
}

void bind_writer(py::module_& module) {
  py::class_<Tokens>(module, "Tokens")
      .def(py::init([](const std::vector<std::vector<uint32_t>>& documents, size_t id_bytes) {
        Tokens tokens(id_bytes);
        for (const auto& ids : documents) tokens.add_document(ids.data(), ids.size());
        return tokens;
      }))
      .def_property_readonly("documents", [](const Tokens& tokens) { return tokens.lengths.size(); })
      .def("__len__", [](const Tokens& tokens) { return tokens.bytes.size() / tokens.id_bytes; });
  module.def("append_tokens", &append_tokens, WithoutGil());
  module.def("write_index", &write_index, WithoutGil());
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(error.what())).ptr());
    }
  });
}

}  // namespace

PYBIND11_MODULE(_shards, module) {
  bind_records(module);
  bind_writer(module);
}
