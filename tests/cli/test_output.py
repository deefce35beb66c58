from rich.console import Console

from sensorloop_cli.output import print_table, table


def test_a_table_in_a_pipe_is_laid_out_as_rich_does_it(capsys):
    headers, rows = ["name", ">count", ""], [("前の窓", 12, "[red]a\x1b"), ("b", 1234567), ("c",)]
    Console(width=200).print(table(headers, rows))
    expected = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    print_table(headers, iter(rows))
    assert capsys.readouterr().out.splitlines() == expected


def test_a_header_is_text_too(capsys):
    Console().print(table(["a[/x]", ">[b]\x1b"], [(1, 2)]))
    assert capsys.readouterr().out.split()[:2] == ["a[/x]", r"[b]\x1b"]
