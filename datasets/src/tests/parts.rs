//! A table in several files.

use super::*;

const FIRST: &str = "user,item,time\n1,10,01/02/2024\n";
const SECOND: &str = "time;item;user\n02/01/2024;20;1\n01/13/2024;10;2\n";

#[test]
fn a_folder_or_a_zip_of_parts_is_one_table() {
    let sandbox = Sandbox::new();
    let files = [
        ("out/day=1/part-0.csv", FIRST),
        ("out/day=2/part-1.csv", SECOND),
        ("out/day=2/part-2", "12/31/2024;30;2\n"),
        ("out/day=2/part-3.csv", ""),
        ("out/day=2/.part-1.csv.crc", "\0"),
        ("out/_SUCCESS", "x"),
        ("out/README.txt", "x"),
        ("out/old/part-0.csv", "9,9,9"),
    ];
    files.iter().for_each(|(name, text)| sandbox.write(name, text));
    sandbox.write("out/day=1/part-0.csv", gzip(FIRST));
    sandbox.write("out.zip", zip(&files));
    for name in ["out", "out.zip"] {
        let data = sandbox.open(name).unwrap();
        assert_eq!(listing(&data), ["1: 10 | 20", "2: 10 | 30"]);
        let summary = data.summary();
        assert!(summary.to_string().contains("Read 3 parts"), "{summary}");
        assert!(summary.warnings.last().unwrap().ends_with("old/part-0.csv\""), "{summary:?}");
    }
    sandbox.write("out/day=3/part-0.csv", "user,item,time\n3,10,01/13/2024\n");
    assert_eq!(sandbox.open("out").unwrap().users(), 3);
}

#[test]
fn a_fault_names_its_part() {
    for (second, problem) in [
        ("user,item,time\n1,2,x\n", "b\\u{1b}.csv, line 2: the time"),
        ("user,item\n1,5\n", "but a.csv has user \"user\", item \"item\", time"),
        ("sku,price\n1,5\n", "If it is no part of the table"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("out/a.csv", FIRST);
        sandbox.write("out/b\x1b.csv", second);
        assert_refused(sandbox.open("out"), problem);
    }
}

#[test]
fn a_workbook_is_told_from_a_zip_of_parts() {
    let workbook = zip(&[("[Content_Types].xml", ""), ("xl/workbook.xml", "")]);
    assert_refused(Sandbox::new().read(workbook), "cannot be read as a workbook");
}

#[test]
fn partitions_are_columns_where_the_files_lack_them() {
    for (first, second, rows) in [
        ("year=2023/month=12", "year=2024/month=1", "user,item"),
        ("dt=20231231", "dt=20240101", "user,item"),
        ("ds=2024-01-01 09%3A00", "ds=2024-01-01 10%3A00", ""),
    ] {
        let sandbox = Sandbox::set("holdout: none");
        sandbox.write(&format!("out/{first}/a.csv"), format!("{rows}\n1,30\n"));
        sandbox.write(&format!("out/{second}/a.csv"), format!("{rows}\n1,10\n"));
        let data = sandbox.open("out").unwrap();
        assert!(data.has_order() && splits(&data) == ["1: 30 10///"], "{first}");
    }
    let sandbox = Sandbox::set("holdout: none, drop: {shop: [b]}");
    sandbox.write("out/date=2024-01-01/shop=a/a.csv", "user,item,date\n1,10,2030-01-01\n");
    sandbox.write("out/date=2024-01-02/shop=a/a.csv", "user,item,date\n1,30,2020-01-01\n");
    sandbox.write("out/date=2024-01-02/shop=b/a.csv", "user,item,date\n1,50,2020-01-01\n");
    assert_eq!(splits(&sandbox.open("out").unwrap()), ["1: 30 10///"]);
}

#[test]
fn a_split_of_ones_own_is_never_merged() {
    for (train, test) in [
        ("ml_train.csv", "ml_test.csv"),
        ("train/a.csv", "test/a.csv"),
        ("split=train/a", "split=val/a"),
    ] {
        let sandbox = Sandbox::new();
        let files = [(train, "1,2\n"), (test, "1,3\n")];
        files.iter().for_each(|(name, rows)| sandbox.write(&format!("out/{name}"), rows));
        sandbox.write("out.zip", zip(&files));
        let path = sandbox.path("out").join(test.split('/').next().unwrap());
        assert_refused(sandbox.open("out"), &format!("={}", path.display()));
        assert_refused(sandbox.open("out.zip"), "is already split");
    }
}
