import io
import re

from fontTools.fontBuilder import FontBuilder
from fontTools.misc.psCharStrings import T2CharString
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, ContentStream, DictionaryObject, FloatObject, NameObject

from safefetch.reader import Document
from safefetch.reader.convert import convert
from tests.support.origin import reply

SITE = "https://www.site.test"
URL = f"{SITE}/docs/page.html"


def converted(body, content_type="text/html; charset=utf-8", whole_page=False):
    """The conversion alone, in this process."""
    fields = convert(
        body.encode() if isinstance(body, str) else body, content_type, URL, whole_page=whole_page
    )
    return Document._from_conversion(URL, fields)


def typed(body, content_type="text/html; charset=utf-8", status=200):
    body = body.encode() if isinstance(body, str) else body
    return reply(body, f"Content-Type: {content_type}", status=status)


def shown(text, before="", size=12, at="72 700"):
    return f"q BT {before} /F1 {size} Tf {at} Td ({text}) Tj ET Q\n"


def pdf(*pages, title=None, password=None, form="", form_matrix=(1, 0, 0, 1, 0, 0), font=None):
    """A page may draw `/Form Do` and `/Picture Do`, and set `/Clear gs`."""
    writer = PdfWriter()
    font = font or _dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    resources = {
        "Font": _dictionary(F1=font),
        "ExtGState": _dictionary(Clear=_dictionary(ca=FloatObject(0))),
        "XObject": _dictionary(Picture=_stream("", Subtype="/Image")),
    }
    matrix = ArrayObject(map(FloatObject, form_matrix))
    resources["XObject"] = _dictionary(
        Form=_stream(form, Subtype="/Form", Matrix=matrix, Resources=_dictionary(**resources)),
        Picture=resources["XObject"]["/Picture"],
    )
    for operations in pages:
        page = writer.add_blank_page(612, 792)
        page[NameObject("/Resources")] = _dictionary(**resources)
        page.replace_contents(_stream(operations))
    if title:
        writer.add_metadata({"/Title": title, "/Subject": "About it"})
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def mathematics_font():
    """As TeX embeds one: only the font program says that the code of "2" draws "element of"."""
    glyphs = {ord("x"): "x", ord("2"): "element", ord("X"): "X"}
    builder = FontBuilder(1000, isTTF=False)
    builder.setupGlyphOrder(order := [".notdef", *glyphs.values()])
    builder.setupCFF("Maths", {}, {name: T2CharString(program=["endchar"]) for name in order}, {})
    table = builder.font["CFF "]
    table.cff.topDictIndex[0].Encoding = [glyphs.get(code, ".notdef") for code in range(256)]
    program = _stream("", Subtype="/Type1C")
    program.set_data(table.compile(builder.font))
    descriptor = _dictionary(Type="/FontDescriptor", FontName="/Maths", FontFile3=program)
    return _dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Maths", FontDescriptor=descriptor)


def _stream(operations, **entries):
    stream = ContentStream(None, None)
    stream.set_data(operations.encode())
    stream.update(_dictionary(**entries))
    return stream


def _dictionary(**entries):
    return DictionaryObject(
        {
            NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value
            for key, value in entries.items()
        }
    )


def inside(for_model):
    """What lies within the boundary."""
    return re.search(r"^<(untrusted-content-\w+)>\n(.*)\n</\1>$", for_model, re.S | re.M)[2]
