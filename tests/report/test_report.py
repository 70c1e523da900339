"""The HTML report, and names that stay text wherever they are written."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from onnxsplit import plan_split

from ..models.net import Net
from ..support import saved, snapshot

MARKUP = "</title></svg><script>document.title='ran'</script><img src=x>\"&\x1b[2J\n../../up"


@pytest.fixture
def named_model(tmp_path):
    net = Net("names", Path())
    h = net.input(f"{MARKUP}in")
    for index in range(4):
        h = net.dense(h, net.weight(name=f"{MARKUP}w{index}"), out=f"{MARKUP}{index}")
    net.output(h)
    return saved(net.model(), tmp_path / "<b>model.onnx")


def tags_of(page):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    return tags


@pytest.mark.parametrize("command", [["-n", 4], ["-n", 4, "--dry-run"], ["inspect"]])
def test_names_stay_text_in_the_page_and_on_the_terminal(cli, named_model, command):
    status, out, _ = cli(*command, named_model, "--report", "r.html", "-v")
    assert status == 0 and "\x1b" not in out and "\\x1b[2J\\n" in out
    page = Path("r.html").read_text()
    tags = tags_of(page)
    assert not {"script", "img", "b", "link"} & {tag for tag, _ in tags}
    assert not {"src", "href"} & {name for _, attributes in tags for name in attributes}
    assert "&lt;script&gt;" in page and ("NOT VERIFIED" in page) == (command != ["-n", 4])


def test_names_reach_no_script_no_file_name_and_no_error_raw(cli, refused, named_model, chain):
    for model, folder in ((named_model, "odd"), (chain, "plain")):
        cli(model, "-n", 2, "-o", folder)
        cli("export", folder, "-o", f"{folder}-gpus", "--gpus", "0,1")
    odd, plain = snapshot("odd-gpus"), snapshot("plain-gpus")
    assert odd.keys() == plain.keys() and odd["run.py"] == plain["run.py"]
    assert "\x1b" not in refused(named_model, "--cut", MARKUP)


def test_a_notebook_shows_the_same_picture(named_model):
    plan = plan_split(named_model, 3)
    (picture,) = re.findall("<svg.*</svg>", plan._repr_html_())
    assert picture in plan.to_html()
    words = {element.text for element in ElementTree.fromstring(picture).iter()}
    assert {"Weight so far", "Cost so far", "Wiring", "part 2"} <= words


def test_the_page_does_not_grow_with_the_model(awkward):
    assert len(plan_split(awkward("deep_chain"), 4).to_html()) < 80_000


def test_chromium_renders_it_and_runs_nothing(cli, named_model, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("Chromium is not installed")
    cli(named_model, "-n", 4, "--report", "r.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom screenshot=shot.png"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/p"]
    page = (tmp_path / "r.html").as_uri()
    dom = subprocess.run([*command, page], capture_output=True, text=True, timeout=120).stdout
    assert "<title>&lt;b&gt;model.onnx" in dom and dom.count("<polygon") == 4
    assert "<script" not in dom and Path("shot.png").stat().st_size > 15_000
