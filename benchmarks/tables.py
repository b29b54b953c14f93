"""Rows as Markdown tables."""

from collections import defaultdict


def table_lines(rows):
    """The rows are dicts, whose keys head the columns."""
    heads = list({head: None for row in rows for head in row})
    lines = [heads, *([str(row.get(head, "")) for head in heads] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]


def format_tables(rows):
    """Each row names its table under the key "table"."""
    tables = defaultdict(list)
    for row in rows:
        tables[row["table"]].append({head: cell for head, cell in row.items() if head != "table"})
    return "".join("\n".join(["", f"## {title}", "", *table_lines(table), ""]) for title, table in tables.items())
