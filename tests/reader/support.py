import io
import re

from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from safefetch.reader import Document
from safefetch.reader.convert import convert
from tests.support.origin import reply

URL = "https://www.site.test/docs/page.html"


def converted(body, content_type="text/html; charset=utf-8"):
    """The conversion alone, in this process."""
    fields = convert(body.encode() if isinstance(body, str) else body, content_type, URL)
    return Document._from_conversion(URL, fields)


def typed(body, content_type="text/html; charset=utf-8", status=200):
    body = body.encode() if isinstance(body, str) else body
    return reply(body, f"Content-Type: {content_type}", status=status)


def shown(text, before="", size=12, at="72 700"):
    return f"q BT {before} /F1 {size} Tf {at} Td ({text}) Tj ET Q\n"


def pdf(*pages, title=None, password=None):
    writer = PdfWriter()
    font = _dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    for operations in pages:
        page = writer.add_blank_page(612, 792)
        page[NameObject("/Resources")] = _dictionary(Font=_dictionary(F1=font))
        content = ContentStream(None, writer)
        content.set_data(operations.encode())
        page.replace_contents(content)
    if title:
        writer.add_metadata({"/Title": title, "/Subject": "About it"})
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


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
