//! The limits on expansion and on a row's length hold for every format.

use std::sync::Arc;

use ::parquet::arrow::ArrowWriter;
use ::parquet::basic::Compression;
use ::parquet::file::properties::WriterProperties;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions};

use super::*;

const EXPANDS: &str = "expands to more than 200 times";

/// As Parquet and as an Arrow file, each row with the same title.
fn columnar(title: &str, rows: usize) -> [Vec<u8>; 2] {
    let column = |text: &str| Arc::new(StringArray::from(vec![text; rows])) as ArrayRef;
    let columns = [("user", column("1")), ("item", column("2")), ("title", column(title))];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let packed = WriterProperties::builder().set_compression(Compression::ZSTD(Default::default()));
    let properties = packed.set_dictionary_enabled(false).build();
    let mut parquet = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    parquet.write(&batch).unwrap();
    let options =
        IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD)).unwrap();
    let mut arrow = FileWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
    arrow.write(&batch).unwrap();
    [parquet.into_inner().unwrap(), arrow.into_inner().unwrap()]
}

/// Each row is the `cell`, and then one that is `gap` columns further on.
fn workbook(cell: &str, gap: &str, rows: usize) -> Vec<u8> {
    let text = |place: String, text| {
        format!("<c r=\"{place}\" t=\"inlineStr\"><is><t>{text}</t></is></c>")
    };
    let row = |at| {
        format!("<row>{}{}</row>", text(format!("A{at}"), cell), text(format!("{gap}{at}"), "1"))
    };
    let sheet = format!(
        "<worksheet><sheetData>{}</sheetData></worksheet>",
        String::from_iter((1..=rows).map(row))
    );
    let link = |kind: &str, target: &str| {
        let kind =
            format!("http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}");
        format!(
            "<Relationships><Relationship Id=\"a\" Type=\"{kind}\" Target=\"{target}\"/></Relationships>"
        )
    };
    zip(&[
        ("[Content_Types].xml", ""),
        ("_rels/.rels", &link("officeDocument", "xl/workbook.xml")),
        ("xl/_rels/workbook.xml.rels", &link("worksheet", "worksheets/a.xml")),
        (
            "xl/workbook.xml",
            "<workbook xmlns:r=\"r\"><sheets><sheet name=\"A\" r:id=\"a\"/></sheets></workbook>",
        ),
        ("xl/worksheets/a.xml", &sheet),
    ])
}

#[test]
fn the_parts_of_a_folder_share_one_limit_whatever_their_formats() {
    let title = "x".repeat(100_000);
    let text = format!("user,item,title\n{}", format!("1,2,{title}\n").repeat(10));
    let [parquet, arrow] = columnar(&title, 400);
    let (zstd_text, bzip2_text) = (zstd(&text).repeat(40), bzip2(&text).repeat(40));
    for part in
        [zstd_text, bzip2_text, zstd(tar("a.csv", text.repeat(25).as_bytes())), parquet, arrow]
    {
        let sandbox = Sandbox::new();
        sandbox.write("parts/0", &part);
        assert_eq!(sandbox.open("parts").unwrap().users(), 1);
        (1..4).for_each(|name| sandbox.write(&format!("parts/{name}"), &part));
        assert_refused(sandbox.open("parts"), EXPANDS);
    }
    assert_refused(Sandbox::new().read(workbook("1", "XFD", 6000)), EXPANDS);
}

#[test]
fn a_row_that_is_too_long_is_refused_in_every_format() {
    let long = "x".repeat(3 << 19);
    let object = format!("{{\"user\": 1, \"item\": 2, \"title\": \"{long}\"}}");
    let texts = [format!("user,item,title\n1,2,{long}\n"), format!("[{object}]"), object];
    for bytes in
        texts.map(zstd).into_iter().chain(columnar(&long, 1)).chain([workbook(&long, "B", 1)])
    {
        assert_refused(Sandbox::set("on_bad_row: skip").read(bytes), "the row is longer than");
    }
}
