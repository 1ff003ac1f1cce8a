"""Settles a file's shape from its first records, and gives each set of keys its own row builder."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from tuneyard.common.schema import suggest
from tuneyard.data.files import limits
from tuneyard.data.files.json_values import check_nesting
from tuneyard.data.reading.problems import Kind, ProblemLog, QuestionError, RowError, quote, quote_all, storable
from tuneyard.data.shapes import column_names
from tuneyard.data.shapes.build import Fields, RowBuilder
from tuneyard.data.shapes.checks import RowChecks
from tuneyard.data.shapes.choices import choice_keys
from tuneyard.data.shapes.content import Notes
from tuneyard.data.shapes.detect import Layout, Shape, ShapeError, mapped_parts
from tuneyard.data.shapes.image_columns import ImageColumns
from tuneyard.data.shapes.methods import ROW_BUILDERS
from tuneyard.data.shapes.sources import Template
from tuneyard.data.shapes.tools import ToolLists
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.methods import METHODS, Method

Build = Callable[[Fields], Fields]

_REMEMBERED_KEY_SETS = 1000


class RowReader:
    def __init__(self, options: ReadOptions, log: ProblemLog) -> None:
        self.format: str | None = None
        self.method: Method | None = options.method
        self.methods: list[Method] = []
        self.columns: dict[str, None] = {}
        self.notes: Notes = []
        self.builders: dict[tuple[str, ...], Build] = {}
        self.is_in_zip: Callable[[str], bool] = lambda name: False
        self._options, self._log = options, log
        self._layout: Layout | None = None
        self._tool_lists = ToolLists()
        self._settled = self._has_images = False
        self._head: dict[tuple[str, ...], list[Fields]] = {}
        self._mapped = mapped_parts(options)
        self.mapped_columns = [column for source in self._mapped.values() for column in source.columns]

    def settle(self, records: list[Fields], line: int) -> None:
        """The commonest keys that make a known shape decide for the file. Does nothing without records."""
        if not (records := list(filter(_is_shallow, records))):
            return
        self._settled = True
        for record in records:
            self._head.setdefault(tuple(record), []).append(record)
        ranked = sorted(self._head.values(), key=len, reverse=True)
        shapes = [self._shape_of(group) for group in ranked]
        self._has_images = any(shape.images.have_any for shape in shapes)
        # Rows that lack their reply or answer must not decide, however many they are.
        shapes.sort(key=lambda shape: not shape.methods or shape.lacks_replies())
        if shapes[0].methods:
            self.format, self.methods = shapes[0].name, shapes[0].methods
        try:
            _check_saved_by_row(records)
            self._check_mapping(records)
            self._layout = self._first_layout(shapes)
            # A question about any of these rows comes before the first row is read.
            for group in ranked:
                self._ask_about(group)
        except (ShapeError, QuestionError) as error:
            self._layout = None
            self._log.about_file("error", str(error), line)
        if self.format:
            self.method = self.method or next(iter(self.methods), None)

    def builder_for(self, record: Fields, line: int) -> Build:
        # A fault in this record's values must not be remembered for all records with its keys.
        check_nesting(record)
        if not self._settled:
            self.settle([record], line)
        self.add_columns(record)
        try:
            build = self._new_builder(self._head.get(tuple(record), [record]))
        except RowError as error:
            build = _always_raise(error)
        if len(self.builders) >= _REMEMBERED_KEY_SETS:
            self.builders.clear()
        if sum(map(len, record)) < 20_000:
            self.builders[tuple(record)] = build
        return build

    def add_columns(self, keys: Iterable[str]) -> None:
        for key in keys:
            if len(self.columns) < limits.MAX_COLUMNS:
                self.columns[storable(key[:500])] = None

    def _shape_of(self, records: list[Fields]) -> Shape:
        images = ImageColumns(records, self._mapped, self._options.ignore, self.is_in_zip)
        shape = Shape(records, self._options, images)
        # Rows with a further column count too: often only a thumbs down comes with a comment.
        own = records[0].keys()
        wider = [one for group in self._head.values() if group[0].keys() > own for one in group]
        whole = Shape(records + wider, self._options, images) if wider else shape
        shape.methods[:0] = [method for method, builder in ROW_BUILDERS.items() if builder.comes_first(whole)]
        return shape

    def _first_layout(self, shapes: list[Shape]) -> Layout:
        errors = []
        for shape in shapes:
            try:
                layout = _layout_for(shape, self._options.method or next(iter(shape.methods), "sft"))
                layout = replace(layout, choices=shape.with_side_parts(layout).choices)
            except ShapeError as error:
                errors.append(error)
                # A few stray rows must not answer a question that most rows raise.
                if shape.methods and self._options.method in (None, *shape.methods):
                    break
            else:
                self.format, self.methods, self.method = shape.name, shape.methods, layout.method
                return layout
        raise errors[0]

    def _check_mapping(self, records: list[Fields]) -> None:
        keys = list(dict.fromkeys(key for record in records for key in record))
        for part, source in self._mapped.items():
            for column in source.columns:
                if any(column.locate(record) for record in records):
                    continue
                hint = " Write {{ and }} for literal braces." if isinstance(source, Template) else ""
                where = f"the {source.label}" if isinstance(source, Template) else f"the mapping for {part}"
                nearest = suggest(column.label, [key[:40] for key in keys[:100]])[:300]
                raise ShapeError(f"There is no column {quote(column.label)}, which {where} names. {nearest}{hint}")

    def _ask_about(self, records: list[Fields]) -> None:
        try:
            self._new_builder(records, quietly=True)
        except QuestionError:
            raise
        except RowError:
            pass

    def _new_builder(self, records: list[Fields], *, quietly: bool = False) -> Build:
        """Makes a builder for records with the same keys: those of the file's head, or the first one after it."""
        if self._layout is None:
            raise UnreadRowError
        layout, shape, note = self._layout, self._shape_of(records), None
        images, records, record = shape.images, shape.records, shape.records[0]
        images.ask()
        try:
            if not layout.needs_answer and "answer" in layout.parts:
                layout = self._with_the_answer_at_hand(layout, shape, record)
            if missing := self._missing(layout, record):
                layout = self._own_layout(shape, layout.method, missing)
                columns = quote_all(source.label for source in layout.parts.values())
                note = f"The row has no {quote(missing[0])} like the others, and was read from {columns}. Check it."
            layout = shape.with_side_parts(layout)
        except ShapeError as error:
            raise RowError(Kind.MISSING, str(error)) from None
        if images:
            layout = replace(layout, ignored=layout.ignored | images.names, has_images=images.have_any)
        builder = ROW_BUILDERS[layout.method](layout, record, self.notes, self._tool_lists)
        checks = RowChecks(layout, records, builder.unseen)
        build = checks.around(builder.build)
        if images or self._has_images:
            reads_tags = self._has_images or images.have_any
            build = images.around(build, self.notes, may_lack="prompt" not in layout.parts, reads_tags=reads_tags)
        if not quietly:
            self._say_what_is_used(layout, builder, checks.marks)
            if images.have_any:
                self._log.about_file("notice", images.described(layout.parts.get("prompt")))
        if note is None:
            return build

        def build_and_warn(record: Fields) -> Fields:
            self.notes.append((Kind.OTHER_SHAPE, note))
            return build(record)

        return build_and_warn

    def _with_the_answer_at_hand(self, layout: Layout, shape: Shape, record: Fields) -> Layout:
        """Drops the answer for a row that lacks its column, unless the row has one under another name."""
        has_another = "grpo" in shape.methods and not shape.mapped
        if has_another or all(column.locate(record) for column in layout.parts["answer"].columns):
            return layout
        return replace(layout, parts={part: source for part, source in layout.parts.items() if part != "answer"})

    def _missing(self, layout: Layout, record: Fields) -> list[str]:
        sources = layout.parts.values()
        return [column.label for source in sources for column in source.columns if not column.locate(record)]

    def _own_layout(self, shape: Shape, method: Method, missing: list[str]) -> Layout:
        """For a row that is complete in another shape. A leftover `text` column does not make it so."""
        # One good reply alone does not show that its file suits a method with labels.
        suits = ("sft" if METHODS[method].has_labels else method) in shape.methods
        if suits and shape.name != "text" and not shape.mapped and not shape.lacks_replies():
            return _layout_for(shape, method)
        has = f"It has {quote_all(shape.keys)}" if shape.keys else "It is empty"
        raise RowError(Kind.MISSING, f"The row has no {quote_all(missing)}. {has}. Add what is missing, or remove it.")

    def _say_what_is_used(self, layout: Layout, builder: RowBuilder, marks: list[str]) -> None:
        for part in ("input", "context"):
            if part in layout.parts and column_names.plain(layout.parts["prompt"].label) != "instruction":
                joined = f"{quote(layout.parts['prompt'].label)}, a blank line and {quote(layout.parts[part].label)}"
                self._log.about_file("notice", f"The prompt is {joined}. Give a template to change that.")
        if self.format == "classification" and (label := layout.parts.get("completion")):
            other_way = "" if layout.has_images else " To learn the texts themselves, map their column as `text`."
            self._log.about_file("notice", f"The reply is the label in {quote(label.label)}.{other_way}")
        if layout.choices:
            listed = f"The options in {quote_all(layout.choices.keys)} are listed after the prompt."
            self._log.about_file("notice", f"{listed} Give a template to change that.")
        if unseen := choice_keys(builder.unseen if "prompt" in self._mapped else []):
            message = f"The model will not see {quote_all(unseen)}. If the prompt needs that as text, give a template."
            self._log.about_file("warning", message)
        elif unused := sorted({*builder.unused} - {*marks}):
            self._log.about_file("notice", f"Columns that are not used: {quote_all(unused)}.")


class UnreadRowError(RowError):
    """The file's shape is unknown, which has been said once for all its rows."""

    def __init__(self) -> None:
        super().__init__(Kind.MISSING, "")


def _layout_for(shape: Shape, method: Method) -> Layout:
    return shape.layout(method, ROW_BUILDERS[method].main_layout)


def _check_saved_by_row(records: list[Fields]) -> None:
    """A table in one object that `table_rows` could not unpack, as when its columns differ in length."""
    record = records[0]
    if len(records) > 1 or len(record) < 2 or not all(isinstance(value, dict | list) for value in record.values()):
        return
    numbered = [value if isinstance(value, dict) else {} for value in record.values()]
    by_number = all(map(str.isdecimal, record)) or all(keys and all(map(str.isdecimal, keys)) for keys in numbered)
    if by_number or all(isinstance(value, list) and value and isinstance(value[0], str) for value in record.values()):
        raise ShapeError(
            "The file holds a whole table as one object, and needs an object for each row. "
            "In pandas, save it with to_json(path, orient='records', lines=True)."
        )


def _is_shallow(record: Fields) -> bool:
    try:
        check_nesting(record)
    except RowError:
        return False
    return True


def _always_raise(error: RowError) -> Build:
    def build(record: Fields) -> Fields:
        # Without this the traceback would grow with every row.
        raise error.with_traceback(None)

    return build
