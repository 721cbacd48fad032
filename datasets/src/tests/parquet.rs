//! Parquet files give what the same table gives as text.

use std::sync::Arc;

use ::parquet::basic::Compression;
use ::parquet::column::writer::ColumnWriter::*;
use ::parquet::data_type::Int96;
use ::parquet::file::properties::WriterProperties;
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;

use super::*;

/// A row group for each two rows. Columns are optional, and an empty cell is a null.
pub(super) fn file(columns: &[&str], rows: &str, codec: Compression) -> Vec<u8> {
    let fields: String = columns.iter().map(|column| format!("optional {column};")).collect();
    let schema = Arc::new(parse_message_type(&format!("message m {{ {fields} }}")).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_compression(codec).build());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    for rows in Vec::from_iter(rows.lines()).chunks(2) {
        let mut group = writer.next_row_group().unwrap();
        for at in 0..columns.len() {
            let mut column = group.next_column().unwrap().unwrap();
            for cell in rows.iter().map(|row| row.split(',').nth(at).unwrap()) {
                let levels = Some(&[i16::from(!cell.is_empty())][..]);
                let whole = || cell.parse::<i64>().unwrap_or(0);
                match column.untyped() {
                    Int32ColumnWriter(out) => out.write_batch(&[whole() as i32], levels, None),
                    Int64ColumnWriter(out) => out.write_batch(&[whole()], levels, None),
                    Int96ColumnWriter(out) => {
                        let day = Int96::from(vec![0, 0, 2_460_000 + whole() as u32]);
                        out.write_batch(&[day], levels, None)
                    }
                    DoubleColumnWriter(out) => {
                        out.write_batch(&[cell.parse().unwrap()], levels, None)
                    }
                    ByteArrayColumnWriter(out) => out.write_batch(&[cell.into()], levels, None),
                    FixedLenByteArrayColumnWriter(out) => {
                        out.write_batch(&[whole().to_be_bytes().to_vec().into()], levels, None)
                    }
                    _ => unreachable!(),
                }
                .unwrap();
            }
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn every_codec_and_type_of_time_gives_the_same_dataset() {
    let rows = "9007199254740993,007,300\n9007199254740993,7,100\n9007199254740992,7,50\n";
    let expected = Sandbox::new().read(format!("user,item,time\n{rows}")).unwrap().fingerprint();
    for (time, codec) in [
        ("int64 time", Compression::UNCOMPRESSED),
        ("int64 time (TIMESTAMP(NANOS,true))", Compression::SNAPPY),
        ("int64 time (TIMESTAMP_MILLIS)", Compression::GZIP(Default::default())),
        ("int96 time", Compression::ZSTD(Default::default())),
        ("int32 time (DATE)", Compression::LZ4_RAW),
        ("double time", Compression::SNAPPY),
    ] {
        let bytes = file(&["int64 user", "binary item (UTF8)", time], rows, codec);
        for bytes in [gzip(&bytes), bytes] {
            assert_eq!(Sandbox::new().read(bytes).unwrap().fingerprint(), expected, "{time}");
        }
    }
}

#[test]
fn numbers_are_read_as_their_type_says() {
    let rating = "fixed_len_byte_array(8) rating (DECIMAL(10,2))";
    let columns = ["int64 user (UINT_64)", "double item", rating];
    let bytes = file(&columns, "-1,7,350\n2,8,349\n3,9,-400\n", Compression::SNAPPY);
    let data = Sandbox::set("min_rating: 3.5").read(bytes).unwrap();
    assert_eq!(listing(&data), ["18446744073709551615: 7"]);
}

#[test]
fn a_bad_row_has_its_number() {
    let read =
        |columns: [&str; 2], rows| Sandbox::new().read(file(&columns, rows, Compression::SNAPPY));
    let data = read(["int32 user", "int32 item"], "1,2\n1,3\n,4\n1,5").unwrap();
    assert_eq!((data.users(), data.summary().rows_missing_id), (1, 1));
    assert_refused(
        read(["double user", "int32 item"], "1,2\n1,3\n1e16,3"),
        "row 3: the id \"10000000000000000\" is a floating",
    );
    assert_refused(read(["int96 user", "int32 item"], "1,2"), "set data.columns.user");
}
