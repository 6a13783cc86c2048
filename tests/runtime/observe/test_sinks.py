import io
import os
from pathlib import Path

from kiln.observe.events import EventFile, Noted, Skipped, Stepped, Stream, Warned
from kiln.observe.terminal import Bar, Lines, Terminal
from tests.runtime.training import Recorder, read_events


def step(number, loss=1.0, time=0.0):
    return Stepped(step=number, epoch=1, loss=loss, lr=0.1, samples=50, data_wait_seconds=0, time=time)


def test_a_sink_on_a_full_disk_is_dropped_and_the_others_are_told_once():
    heard = Recorder()
    stream = Stream([EventFile(Path("/dev/full")), heard])
    stream.emit(Noted(message="one"))
    stream.emit(Noted(message="two"))
    stream.close()
    assert [type(event) for event in heard.events] == [Noted, Warned, Noted]
    assert "No space left" in heard.events[1].cause
    assert heard.closed


def test_events_are_strict_json_whatever_the_loss_or_the_file_name(tmp_path):
    name = "猫" + os.fsdecode(b"\xff.png")
    stream = Stream([EventFile(tmp_path / "events.jsonl")])
    stream.emit(step(1, float("nan")))
    stream.emit(Skipped(sample=name, cause="empty"))
    stream.close()
    stepped, skipped = read_events(tmp_path)
    assert (stepped["event"], stepped["loss"], skipped["sample"]) == ("step", None, name)


def test_plain_lines_come_every_ten_seconds():
    output = io.StringIO()
    lines = Lines(output, 100)
    for number in range(1, 13):
        lines.advance(step(number, loss=number, time=number * 2.0))
    assert output.getvalue().splitlines() == [
        "step 1/100  loss 1.0000  lr 1.00e-01",
        "step 6/100  loss 4.0000  lr 1.00e-01  25 samples/s  3:08 left",
        "step 11/100  loss 9.0000  lr 1.00e-01  25 samples/s  2:58 left",
    ]


def test_the_bar_draws_on_a_terminal_and_gives_the_cursor_back(monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    screen = Screen()
    bar = Bar(screen, 100)
    bar.advance(step(7, loss=0.25))
    bar.clear()
    assert "loss 0.2500" in screen.getvalue()
    assert "7/100" in screen.getvalue()
    assert screen.getvalue().rindex("\x1b[?25h") > screen.getvalue().rindex("\x1b[?25l")


def test_many_unreadable_images_do_not_flood_an_ascii_terminal():
    warnings = io.TextIOWrapper(io.BytesIO(), "ascii")
    terminal = Terminal(io.StringIO(), warnings)
    for number in range(50):
        terminal.handle(Skipped(sample=f"猫{number}.png", cause="empty"))
    assert len(warnings.buffer.getvalue().splitlines()) == 10
