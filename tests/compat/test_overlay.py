"""`compat.install()`, with and without a real library beneath. The real ones here are small fakes in a folder."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pickle
import sys
import textwrap
from collections import Counter
from dataclasses import replace

import public_calls
import pytest
import torch

import tilewright as tw
from tilewright._ops.route import served
from tilewright.compat._hooks import overlay
from tilewright.compat._hooks.drop_in import LIBRARIES

REAL_FLASH_ATTN = {
    "flash_attn/__init__.py": """
        from flash_attn.flash_attn_interface import flash_attn_func
        __version__ = "2.7.0"
    """,
    "flash_attn/flash_attn_interface.py": """
        def _flash_attn_forward(*args):
            return "real forward"

        def _flash_attn_backward():
            return "real backward"

        def flash_attn_func(q, k, v, dropout_p=0.0, causal=False, newer_option=None):
            return _flash_attn_forward(q, k, v, 0.0, 1.0, False, -1, -1, 0.0, None, False)
    """,
    "flash_attn/bert_padding.py": "def pad_input(): return 'real padding'",
    "flash_attn/losses.py": "NAME = 'real losses'",
}
REAL_DEEP_GEMM = {
    "deep_gemm/__init__.py": """
        from .utils.layout import get_mk_alignment_for_contiguous_layout, set_mk_alignment_for_contiguous_layout
        sms = []
        set_num_sms = sms.append
        def tf32_hc_prenorm_gemm(): return "really theirs"
        def bf16_gemm_nt(a, b, d, c=None): return "real bf16"
    """,
    "deep_gemm/utils/__init__.py": "",
    "deep_gemm/utils/layout.py": """
        alignment = [128]
        def get_mk_alignment_for_contiguous_layout(): return alignment[-1]
        def set_mk_alignment_for_contiguous_layout(value): alignment.append(value)
    """,
}
BROKEN_FLASH_MLA = {
    "flash_mla/__init__.py": "import flash_mla.flash_mla_interface, flash_mla.cuda",
    "flash_mla/flash_mla_interface.py": "def flash_mla_sparse_fwd(): return 'real'",
}


def metadata(name, version, module):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    return {f"{folder}/METADATA": f"Name: {name}\nVersion: {version}", f"{folder}/top_level.txt": module}


@pytest.fixture(autouse=True)
def provide(tmp_path, monkeypatch):
    """A process in which nothing is installed yet, and a function that puts files on its path."""
    tops = {*LIBRARIES, "flash_attn_3", "server"}

    def forget_libraries():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    def write(*file_sets):
        for files in file_sets:
            for name, text in files.items():
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    def holds_library(folder):
        return any(importlib.machinery.PathFinder.find_spec(top, [folder]) for top in tops)

    importlib.import_module("tilewright._api")
    hidden = forget_libraries()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(folder for folder in sys.path if not holds_library(folder))])
    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not overlay._finder])
    monkeypatch.setattr(overlay, "_finder", overlay._Finder())
    yield write
    if torch.nn.attention.current_flash_attention_impl():
        torch.nn.attention.restore_flash_attention_impl()
    forget_libraries()
    sys.modules.update(hidden)


@pytest.fixture
def q():
    return torch.randn(1, 4, 2, 16, dtype=torch.bfloat16)


def test_nothing_is_shadowed_before_install():
    importlib.import_module("tilewright.compat.flash_mla")
    assert importlib.util.find_spec("flash_mla") is None


@pytest.mark.parametrize(
    "name",
    [
        "deep_gemm",
        "deep_gemm.testing",
        "flash_mla.flash_mla_interface",
        "flash_attn.layers.rotary",
        "flash_attn_interface",
        "mindiesd.layers.flash_attn.attention_forward",
    ],
)
def test_an_absent_library_is_our_module_itself(name):
    tw.compat.install()
    assert importlib.import_module(name) is importlib.import_module(f"tilewright.compat.{name}")
    assert sys.modules[name].__name__ == f"tilewright.compat.{name}"


def test_find_spec_answers_without_importing():
    tw.compat.install()
    assert importlib.util.find_spec("flash_attn") is not None
    assert "flash_attn" not in sys.modules
    assert importlib.util.find_spec("flash_attn.bert_padding") is not None
    assert importlib.util.find_spec("flash_attn.cute") is None


def test_what_we_lack_says_that_it_is_not_offered():
    tw.compat.install()
    import flash_mla

    assert not hasattr(flash_mla, "flash_attn_varlen_qkvpacked_func")
    with pytest.raises(AttributeError, match=r"flash_mla\.flash_attn_varlen_func is not offered"):
        flash_mla.flash_attn_varlen_func()
    with pytest.raises(ImportError, match=r"deep_gemm\.tf32_hc_prenorm_gemm is not offered"):
        from deep_gemm import tf32_hc_prenorm_gemm  # noqa: F401
    for module in "flash_attn.ops", "flash_attn.ops.triton", "flash_attn_3._C":
        with pytest.raises(ModuleNotFoundError, match="is not offered"):
            importlib.import_module(module)


def test_only_the_named_modules_are_replaced_and_calls_add_up():
    tw.compat.install("flash_mla")
    assert importlib.util.find_spec("flash_attn") is None
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash-attn")
    tw.compat.install("flash_attn")
    assert importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_mla")
    assert sys.meta_path.count(overlay._finder) == 1


@pytest.mark.parametrize("name", ["flash-attn", "", ["flash_mla"]])
def test_an_unknown_name_is_refused_with_the_choices(name):
    with pytest.raises(ValueError, match=r"no drop-in named.*choose from deep_gemm"):
        tw.compat.install(name)


@pytest.mark.parametrize(
    ("distribution", "module", "version"),
    [
        ("flash_attn", "flash_attn", "2.8.3"),
        ("flash-attn-3", "flash_attn_3", "3.0.0"),
        ("Flash_Attn_3", "flash_attn_interface", "3.0.0"),
        ("deep-gemm", "deep_gemm", "2.5.0"),
        ("flash-mla", "flash_mla", "1.0.0"),
    ],
)
def test_an_absent_library_has_metadata(distribution, module, version):
    tw.compat.install()
    found = importlib.metadata.distribution(distribution)
    assert found.version == importlib.import_module(module).__version__ == f"{version}+tilewright"
    assert module in found.read_text("top_level.txt").split()


def test_transformers_way_of_finding_a_distribution():
    tw.compat.install()
    assert importlib.metadata.packages_distributions()["flash_attn_interface"] == ["flash-attn-3"]
    assert list(importlib.metadata.distributions(path=[])) == []


def test_an_installed_library_keeps_its_metadata(provide):
    provide(REAL_FLASH_ATTN, metadata("flash-attn", "2.7.0", "flash_attn"), metadata("a-fork", "0.1", "deep_gemm"))
    tw.compat.install()
    assert importlib.metadata.version("flash_attn") == importlib.import_module("flash_attn").__version__ == "2.7.0"
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("deep-gemm")


@pytest.mark.parametrize("imported_before", [False, True])
def test_our_calls_lie_over_the_real_library(provide, q, imported_before):
    provide(REAL_FLASH_ATTN)
    if imported_before:
        importlib.import_module("flash_attn")
    tw.compat.install()
    tw.compat.install()
    import flash_attn
    from flash_attn import bert_padding, flash_attn_interface, losses

    assert torch.equal(flash_attn.flash_attn_func(q, q, q), tw.attention(q, q, q))
    assert flash_attn.flash_attn_func is flash_attn_interface.flash_attn_func
    assert pickle.loads(pickle.dumps(flash_attn.flash_attn_func)) is flash_attn.flash_attn_func
    assert "newer_option" in inspect.signature(flash_attn.flash_attn_func).parameters
    assert (losses.NAME, bert_padding.pad_input()) == ("real losses", "real padding")
    assert flash_attn_interface._flash_attn_backward() == "real backward"


@pytest.mark.parametrize(
    ("change", "options"),
    [
        pytest.param(lambda q: q, {"newer_option": 1}, id="an unknown keyword"),
        pytest.param(lambda q: q.to("meta"), {}, id="another device"),
        pytest.param(lambda q: q.int(), {}, id="a dtype that we refuse"),
    ],
)
def test_the_real_library_keeps_a_call_whole(provide, q, change, options):
    provide(REAL_FLASH_ATTN)
    tw.compat.install()
    from flash_attn import flash_attn_func

    before, changed = served.copy(), change(q.clone())
    assert flash_attn_func(changed, changed, changed, **options) == "real forward"
    assert served - before == Counter(real=1)
    assert isinstance(flash_attn_func(q, q, q), torch.Tensor)


@pytest.mark.parametrize("module", ["flash_attn.flash_attn_interface", "flash_attn_interface"])
def test_a_forward_function_stays_beside_its_real_backward(provide, q, module):
    provide(REAL_FLASH_ATTN, {"flash_attn_interface.py": REAL_FLASH_ATTN["flash_attn/flash_attn_interface.py"]})
    tw.compat.install()
    options = (0.0, 1.0, True, -1, -1, 0.0, None, False) if "." in module else ()
    with torch.no_grad():
        assert importlib.import_module(module)._flash_attn_forward(q, q, q, *options) == "real forward"


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize(
    ("module", "name", "call", "parameters", "added"),
    [
        ("flash_attn_interface", "flash_attn_func", "flash_attn_3", "q, k, v, **options", "return_attn_probs"),
        ("flash_attn_interface", "flash_attn_with_kvcache", "flash_attn_3 cache", "*args, **options", "page_table"),
        ("flash_attn", "flash_attn_varlen_func", "flash_attn packed", "*args, **options", "softcap"),
        ("flash_mla", "flash_mla_sparse_fwd", "flash_mla", "q, kv, indices, sm_scale, **options", "attn_sink"),
    ],
)
def test_a_release_with_other_results_keeps_its_calls(
    provide, monkeypatch, module, name, call, parameters, added, is_older
):
    parameters = parameters if is_older else parameters.replace("**", f"{added}=None, **")
    provide({f"{module}.py": f"def {name}({parameters}): return 'real'"})
    tw.compat.install(module)
    monkeypatch.setattr(getattr(public_calls, module), name, getattr(importlib.import_module(module), name))
    function, make = public_calls.CALLS[call]
    assert isinstance(function(*make("cpu", 24)), str) == is_older


def test_arguments_by_position_mean_what_the_real_release_says(provide, q):
    """Before soft caps came, the slopes stood in their place."""
    parameters = "q, k, v, dropout_p, softmax_scale, causal, window_size, alibi_slopes, unknown=None"
    provide({"flash_attn.py": f"def flash_attn_func({parameters}): return 'real'"})
    tw.compat.install()
    from flash_attn import flash_attn_func

    q, slopes = q[:, :, :1], torch.tensor([2.0])
    arguments = q, q, q, 0.0, None, False, (-1, -1), slopes
    assert torch.equal(flash_attn_func(*arguments), tw.attention(q, q, q, alibi_slopes=slopes))
    assert flash_attn_func(*arguments, 1) == "real"


def test_both_passes_of_a_training_call_are_ours(provide, q):
    provide(REAL_FLASH_ATTN)
    tw.compat.install()
    before = served.copy()
    importlib.import_module("flash_attn").flash_attn_func(q.requires_grad_(), q, q, 0.1).sum().backward()
    assert (served - before).total() == 2 and served["real"] == before["real"]


@pytest.mark.parametrize(("dtype", "options"), [(torch.bfloat16, {"newer": 1}), (torch.int32, {})])
@pytest.mark.parametrize("parameter", ["newer=None", "**others"])
def test_a_handed_over_call_compiles_once(provide, q, dtype, options, parameter):
    q = q.to(dtype)
    provide({"flash_attn/__init__.py": f"def flash_attn_func(q, k, v, dropout_p=0.0, {parameter}): return q + 1"})
    tw.compat.install()
    from flash_attn import flash_attn_func

    torch.compiler.reset()
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def model(x):
        return flash_attn_func(x, x, x, **options)

    assert all(torch.equal(model(q), q + 1) for _ in range(3))
    assert len(graphs) == 1


def test_settings_reach_both_libraries(provide):
    provide(REAL_DEEP_GEMM)
    tw.compat.install()
    import deep_gemm
    from deep_gemm.utils.layout import set_mk_alignment_for_contiguous_layout

    from tilewright.compat import deep_gemm as ours

    try:
        deep_gemm.set_num_sms(2)
        set_mk_alignment_for_contiguous_layout(64)
        assert (deep_gemm.sms, ours.get_num_sms()) == ([2], 2)
        assert deep_gemm.get_mk_alignment_for_contiguous_layout() == ours.get_mk_alignment_for_contiguous_layout() == 64
    finally:
        ours.set_num_sms(0)
        ours.set_mk_alignment_for_contiguous_layout(128)
    assert deep_gemm.tf32_hc_prenorm_gemm() == "really theirs"


@pytest.mark.parametrize("files", [BROKEN_FLASH_MLA, {"flash_mla/notes.txt": ""}], ids=["unbuilt", "a bare folder"])
@pytest.mark.filterwarnings("error")
def test_a_checkout_on_the_path_does_not_win(provide, files):
    provide(files)
    tw.compat.install()
    from flash_mla import flash_mla_interface

    assert flash_mla_interface.__name__ == "tilewright.compat.flash_mla.flash_mla_interface"
    assert importlib.import_module("flash_mla.flash_mla_interface") is flash_mla_interface
    assert importlib.metadata.version("flash-mla") == "1.0.0+tilewright"


def test_a_broken_installation_is_replaced_with_a_warning(provide):
    provide(BROKEN_FLASH_MLA, metadata("flash-mla", "1.0.0", "flash_mla"))
    tw.compat.install()
    with pytest.warns(UserWarning, match=r"installed flash_mla fails to import.*flash_mla\.cuda"):
        assert importlib.import_module("flash_mla").__name__ == "tilewright.compat.flash_mla"


def test_a_program_keeps_the_rest_of_its_own_copy_of_a_library(provide, monkeypatch):
    monkeypatch.setitem(LIBRARIES, "deep_gemm", replace(LIBRARIES["deep_gemm"], vendored="server.copies.deep_gemm"))
    provide({"server/__init__.py": ""}, {f"server/copies/{name}": text for name, text in REAL_DEEP_GEMM.items()})
    tw.compat.install()
    importlib.import_module("server")
    import deep_gemm

    a, d = torch.ones(2, 8, dtype=torch.bfloat16), torch.zeros(2, 2)
    deep_gemm.bf16_gemm_nt(a, a, d)
    assert (d == 8).all()
    assert deep_gemm.tf32_hc_prenorm_gemm() == "really theirs"


@pytest.mark.parametrize("named", [(), ("deep_gemm",)])
def test_under_a_plug_in_only_a_named_drop_in_lies_over_the_real_library(provide, named):
    provide({"server/__init__.py": ""}, REAL_DEEP_GEMM)
    overlay.spare("server")
    tw.compat.install(*named)
    importlib.import_module("server")
    a, d = torch.ones(2, 8, dtype=torch.bfloat16), torch.zeros(2, 2)
    assert importlib.import_module("deep_gemm").bf16_gemm_nt(a, a, d) == (None if named else "real bf16")


@pytest.mark.parametrize(
    ("named", "has_engine", "calls"), [((), False, 1), ((), True, 0), (("sdpa",), True, 1), (("flash_attn",), False, 0)]
)
def test_pytorchs_attention_is_switched_like_a_module(provide, named, has_engine, calls):
    provide({"server/__init__.py": ""})
    overlay.spare("server")
    tw.compat.install(*named)
    if has_engine:
        importlib.import_module("server")
    q, before = torch.randn(1, 1, 8, 16).bfloat16(), served["kernel"]
    with tw.simulate():
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
    assert served["kernel"] - before == calls


@pytest.mark.skipif(not importlib.util.find_spec("tilewright.compat.tilelang"), reason="no TileLang drop-in")
@pytest.mark.parametrize("named", [False, True])
def test_an_installed_tilelang_is_replaced_only_when_named(provide, named):
    provide({"tilelang/__init__.py": "", "tilelang/language.py": ""})
    tw.compat.install(*["tilelang"] * named)
    assert hasattr(importlib.import_module("tilelang"), "jit") == named
    assert hasattr(importlib.import_module("tilelang.language"), "gemm") == named


def test_an_imported_tilelang_cannot_be_replaced(provide):
    provide({"tilelang/__init__.py": ""})
    importlib.import_module("tilelang")
    with pytest.raises(RuntimeError, match="already imported"):
        tw.compat.install("tilelang")
