import inspect

import pytest

import perfd
from perfd.client._options import Options, resolve

EXAMPLES = {
    "run": ("llama", "llama"),
    "url": ("http://127.0.0.1:1/", "http://127.0.0.1:1"),
    "shared_by": ("4", 4),
    "scope": (" Job", "job"),
    "reporting_rank": ("0", 0),
    "cumulative": ("True", True),
    "devices": ("8", 8),
    "device_name": ("Future X1", "Future X1"),
    "precision": ("BF16", "bf16"),
    "peak_tflops": ("989.4", 989.4),
    "total_steps": ("1e5", 100_000),
    "warmup_steps": ("0", 0),
    "attention": ("causal", "causal"),
    "labels": ("team=vision", {"team": "vision"}),
}


@pytest.mark.parametrize("name", inspect.signature(perfd.client.init).parameters)
def test_each_argument_of_init_falls_back_to_a_variable(name):
    text, value = EXAMPLES[name]
    assert resolve({name: None}, {f"PERFD_{name.upper()}": text}) == Options(**{name: value})


def test_client_takes_the_arguments_of_init():
    init, client = map(inspect.signature, (perfd.client.init, perfd.client.Client))
    assert init.parameters == client.parameters


def test_an_argument_goes_before_its_variable_even_at_the_default():
    options = resolve(
        {"shared_by": 1, "cumulative": False}, {"PERFD_SHARED_BY": "4", "PERFD_CUMULATIVE": "1"}
    )
    assert (options.shared_by, options.cumulative) == (1, False)


def test_device_tflops_is_read_as_the_peak():
    assert resolve({}, {"DEVICE_TFLOPS": "312"}).peak_tflops == 312
    assert resolve({}, {"DEVICE_TFLOPS": "312", "PERFD_PEAK_TFLOPS": "989"}).peak_tflops == 989


def test_the_defaults_hold_where_variables_are_empty(caplog):
    options = resolve({}, {"PERFD_URL": "", "PERFD_INTERVAL": " ", "PERFD_DISABLED": ""})
    assert (options.url, options.interval, options.disabled) == ("http://127.0.0.1:9473", 2, False)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("node7", "http://node7:9473"),
        ("node7:80", "http://node7:80"),
        ("[::1]", "http://[::1]:9473"),
        ("https://gateway/perfd/", "https://gateway/perfd"),
    ],
)
def test_urls_as_people_type_them(text, url):
    assert resolve({"url": text}, {}).url == url


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("run", ""),
        ("run", 7),
        ("run", "x" * 257),
        ("url", "ftp://node7"),
        ("url", "http://node7:port"),
        ("shared_by", 0),
        ("shared_by", 1.5),
        ("shared_by", True),
        ("scope", "node"),
        ("reporting_rank", 1),  # without scope="job"
        ("cumulative", "maybe"),
        ("devices", [0, 1]),
        ("precision", "int8"),
        ("peak_tflops", float("nan")),
        ("peak_tflops", 989.4e12),  # FLOP/s
        ("total_steps", 10**400),
        ("warmup_steps", -1),
    ],
)
def test_a_wrong_argument_raises_at_once_and_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^perfd: {name} "):
        perfd.client.Client(**{name: value})


def test_the_whole_jobs_counts_cannot_be_shared():
    with pytest.raises(ValueError, match="shared_by cannot be used with"):
        resolve({"scope": "job", "shared_by": 2}, {})


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PERFD_SHARED_BY", "two"),
        ("PERFD_INTERVAL", "2s"),
        ("PERFD_PEAK_TFLOPS", "989,4"),
        ("DEVICE_TFLOPS", "inf"),
        ("PERFD_REPORTING_RANK", "3"),
        ("PERFD_DISABLED", "\x1b[2J"),
    ],
)
def test_a_wrong_variable_is_logged_and_ignored_unless_strict(caplog, variable, text):
    unreadable = (variable,) if "SHARED" in variable or "TFLOPS" in variable else ()
    assert resolve({}, {variable: text}) == Options(unreadable=unreadable)
    (message,) = caplog.messages
    assert f"{variable} is ignored" in message
    assert message.isprintable()
    with pytest.raises(ValueError, match=variable):
        resolve({}, {variable: text, "PERFD_STRICT": "1"})


def test_secrets_are_not_logged(caplog):
    resolve({}, {"PERFD_TOKEN": "hunter 2", "PERFD_URL": "http://me:hunter2@node7"})
    assert len(caplog.messages) == 2
    assert "hunter" not in caplog.text
