"""Small PDFs, written object by object."""

FONT = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"


def pdf(*texts, size=(72, 96), page="", catalog="", trailer="", more=()):
    """A page for each text, with a black square at its top left. `more` are objects 4 and on."""
    first = 4 + len(more)
    kids = " ".join(f"{first + 2 * number} 0 R" for number in range(len(texts)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(texts)} >>",
        FONT,
        *more,
    ]
    for text in texts:
        drawing = f"0 {size[1] - 12} 12 12 re f BT /F 24 Tf 4 40 Td ({text}) Tj ET"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] {page} "
            f"/Resources << /Font << /F 3 0 R >> >> /Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        ]
    file = "%PDF-1.4\n"
    table = "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(objects) + 1
    end = f"trailer\n<< /Size {count} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return f"{file}xref\n0 {count}\n{table}{end}".encode()


def numbered_pdf(pages, prefix=""):
    return pdf(*(f"{prefix}{number + 1}" for number in range(pages)))


def form(value):
    """Its field has no drawing of its own, as many tools leave it."""
    field = f"/FT /Tx /T (name) /V ({value}) /DA (/F 20 Tf 0 g) /Rect [2 2 70 30] /F 4"
    fields = "/Fields [4 0 R] /NeedAppearances true /DR << /Font << /F 3 0 R >> >>"
    return pdf(
        "",
        page="/Annots [4 0 R]",
        catalog=f"/AcroForm << {fields} >>",
        more=[f"<< /Type /Annot /Subtype /Widget {field} >>"],
    )


def locked_pdf():
    keys = f"/O <{'ab' * 32}> /U <{'cd' * 32}>"
    encryption = f"<< /Filter /Standard /V 1 /R 2 /P -4 {keys} >>"
    return pdf("x", trailer="/Encrypt 4 0 R /ID [<01> <01>]", more=[encryption])
