//! Made-up tables in the shapes of well-known exports.

use super::*;

const ROWS: u64 = 240;

/// 40 users with 6 of 25 items each. In `row`, `{u}`, `{i}`, `{n}`, `{line}` and the like stand for
/// that row's values, and `a|b|c` for each of these in turn.
fn export(header: &str, row: &str) -> String {
    let line = |n: u64| {
        let (user, item) = (n / 6, (n / 6 * 7 + n % 6 * (1 + n / 60)) % 25);
        let date = format!("2024-{:02}-{:02}", 1 + n % 12, 1 + n * 5 % 28);
        let values = [
            ("{u}", (100 + user).to_string()),
            ("{i}", (500 + item).to_string()),
            ("{group}", (70 + item / 5).to_string()),
            ("{n}", n.to_string()),
            ("{line}", (1 + n % 6).to_string()),
            ("{stars}", (3 + n % 7 % 3).to_string()),
            ("{unix}", (1_700_000_000 + n * 7919 % 100_000).to_string()),
            ("{day}", date.replace('-', "")),
            ("{joined}", format!("2020-{:02}-{:02}", 1 + user / 28, 1 + user % 28)),
            ("{store}", (20 + user % 7).to_string()),
            ("{order}", (9000 + n / 3).to_string()),
            ("{percent}", (20 + n * 13 % 79).to_string()),
            ("{price}", format!("{}.99", 1 + 3 * item)),
            ("{date}", date),
        ];
        let filled =
            values.iter().fold(row.to_owned(), |row, (key, value)| row.replace(key, value));
        let choose = |cell| {
            let choices = Vec::from_iter(str::split(cell, '|'));
            choices[n as usize % choices.len()]
        };
        Vec::from_iter(filled.split(',').map(choose)).join(",") + "\n"
    };
    format!("{header}\n{}", String::from_iter((0..ROWS).map(line)))
}

fn roles(data: &Dataset) -> String {
    data.summary().read_as.clone().unwrap().columns.join(" ").replace("ignored", "-")
}

#[test]
fn names_and_values_together_give_the_roles() {
    for (header, row, expected, positives) in [
        (
            "review_id,user_id,business_id,stars,useful",
            "r{n},{u},b{i},{stars},0|1|7",
            "- user item rating -",
            ROWS,
        ),
        (
            "userID,artistID,tagID,year,month,day",
            "{u},{i},1|2|13,2009,{line},{stars}",
            "user item - time time time",
            ROWS,
        ),
        ("t_dat,customer_id,article_id,price", "{date},{u},0{i},0.5", "time user item -", ROWS),
        (
            "order_id,product_id,add_to_cart_order,reordered",
            "{u},{i},{line},0|1",
            "user item - -",
            ROWS,
        ),
        ("artist,listener,plays", "A{i},L{u},1|1|50", "item user -", ROWS),
        ("who,what,when", "u{u},i{i},{unix}", "user item time", ROWS),
        (
            "Customer,Item No,Product,birth date",
            "{u},{line}0,P{i},1990-01-0{line}",
            "user - item -",
            ROWS,
        ),
        ("user,title,place_id,my_score", "{u},Nice {n},{i},{stars}", "user - item rating", ROWS),
        (
            "user_id,book_id,is_read,date_updated,date_added",
            "{u},{i},true|false,{date},{date}",
            "user item label - time",
            120,
        ),
        (
            "app_id,is_recommended,user_id,review_id",
            "{i},yes|yes|no,{u},{n}",
            "item label user -",
            160,
        ),
        ("user,item,clicks", "{u},{i},0|1|9", "user item label", 160),
        ("CustomerID,StockCode,Quantity", "{u}|{u}|{u}|,{i},2|-1|6|1", "user item quantity", 120),
        ("customer,sku,amount", "{u},{i},$5.00|($5.00)|0", "user item quantity", 160),
        ("customer,sku,status,profit", "{u},{i},paid|shipped,-3|4", "user item - -", ROWS),
        ("user,item", "{u}|NULL|<NA>|\\N,{i}", "user item", 60),
        ("_c0,_c1,_c2", "{u},{i},{stars}", "user item rating", ROWS),
        ("", "a{u},b{i},Artist {i},1|35|700", "user item - rating", ROWS),
        ("", "{u},{date},30.{i},-97.{i},{i}", "user time - - item", ROWS),
        ("", "{u},Game {i},purchase|play,1.0|27.3,0", "user item - - -", ROWS),
        ("", "{u},{i},{group},Bar {group},{unix}", "user item - - time", ROWS),
        ("", "{u},{unix},{i}", "user time item", ROWS),
        ("", "{unix},{u},{i}", "time user item", ROWS),
        ("", "{n},{u},{i},{stars}", "- user item rating", ROWS),
        ("", "{i},a{u}@example.org,{date},09:3{line}", "item user time clock", ROWS),
    ] {
        let data = Sandbox::new().read(export(header, row)).unwrap();
        assert_eq!((&*roles(&data), data.summary().interactions), (expected, positives), "{row}");
        assert!(data.users() == 40 && data.items() <= 25, "{row}");
        assert_accounted(&data);
    }
}

/// The assignments of each reading that a message offers.
fn readings(message: &str) -> Vec<Vec<String>> {
    let offers = message.split_once(". Use ").expect(message).1.split(". Or").next().unwrap();
    let assignment = |flag: &str| match flag.strip_prefix('\'') {
        Some(quoted) => quoted.split('\'').next().unwrap().into(),
        None => flag.split(' ').next().unwrap().into(),
    };
    offers
        .split("; or ")
        .map(|offer| offer.split("--set ").skip(1).map(assignment).collect())
        .collect()
}

#[test]
fn each_plausible_reading_is_offered_and_works_as_printed() {
    for (header, row, positives) in [
        ("user_id,asin,parent_asin", "{u},{i},P{i}", &[ROWS, ROWS][..]),
        ("visitorid,event,itemid", "{u},view|addtocart|transaction,{i}", &[80, ROWS]),
        ("user,item,event type", "{u},{i},view|remove_from_cart|purchase|cart", &[60, 180]),
        ("Email,Financial Status,SKU", "{u}@x.org,paid|paid|refunded,{i}", &[160]),
        ("user,item,kind", "{u},{i},like|dislike", &[120]),
        ("customer,sku,is_returned", "{u},{i},False|False|True", &[160, ROWS]),
        ("user,item,foo", "{u},{i},0|1", &[120, ROWS]),
        ("user,item,clicked,purchased", "{u},{i},1|1|0,1|0|0", &[160, 80, ROWS]),
        ("user,item,seen on,paid on,entered", "{u},{i},{date},{date},{date}", &[ROWS, ROWS, ROWS]),
        ("", "{u},{i},{group},pv|buy,{unix}", &[120, ROWS]),
        ("", "0|1,{u},{i}", &[]),
    ] {
        let text = export(header, row);
        let message = Sandbox::new().read(&text).expect_err(row).to_string();
        assert!(message.contains("It starts with \""), "{message}");
        let follow = |reading: &Vec<String>| {
            let data =
                Sandbox::assign(&Vec::from_iter(reading.iter().map(String::as_str))).read(&text);
            data.inspect(assert_accounted).expect(&message).summary().interactions
        };
        let found = Vec::from_iter(readings(&message).iter().map(follow));
        assert_eq!(found, if positives.is_empty() { &[120, ROWS] } else { positives }, "{message}");
    }
    for row in ["WatchEvent|ForkEvent,{u},{i}", "{u},{stars},{i}", "o{n},{u},{i},{date}"] {
        assert_refused(Sandbox::new().read(export("", row)), "--set data.columns.item=3");
    }
}

/// The file is read with no question, in these roles and with so many positives.
#[track_caller]
fn assert_read(header: &str, row: &str, expected: &str, positives: u64) -> Dataset {
    let data = Sandbox::new().read(export(header, row)).expect(header);
    assert_eq!((&*roles(&data), data.summary().interactions), (expected, positives), "{header}");
    assert_accounted(&data);
    data
}

/// The file is refused, and the readings on offer give so many positives.
#[track_caller]
fn assert_asks(header: &str, row: &str, positives: &[u64]) {
    let text = export(header, row);
    let message = Sandbox::new().read(&text).expect_err(header).to_string();
    let follow = |reading: &Vec<String>| {
        let sandbox = Sandbox::assign(&Vec::from_iter(reading.iter().map(String::as_str)));
        sandbox.read(&text).expect(&message).summary().interactions
    };
    assert_eq!(Vec::from_iter(readings(&message).iter().map(follow)), positives, "{message}");
}

#[test]
fn a_number_is_the_rating_only_if_its_name_and_its_values_say_so() {
    for name in ["Rate", "risk_score", "completion_rate"] {
        assert_read(&format!("user,item,{name}"), "{u},{i},{percent}", "user item -", ROWS);
    }
    assert_read("user,item,discount_rate", "{u},{i},0|0|5|10", "user item -", ROWS);
    assert_read("", "u{u},p{i},{price}", "user item -", ROWS);
    assert_asks("user,item,qty,rate", "{u},{i},2,{stars}", &[ROWS, ROWS]);
    assert_asks("user,item,taste_score", "{u},{i},{stars}", &[ROWS, ROWS]);
    for header in ["user,item,rate", "user,item,note", "user,item,food_rating", ""] {
        assert_read(header, "{u},{i},{stars}", "user item rating", ROWS);
    }
    assert_read("user,item,my_score", "{u},{i},60|75|90", "user item rating", ROWS);
}

#[test]
fn a_date_of_eight_digits_is_a_time_and_no_id() {
    assert_read("", "u{u},{day},p{i}", "user time item", ROWS);
    assert_read("", "{day},{u},{i}", "time user item", ROWS);
    assert_read("", "{u},{i},{day}", "user item time", ROWS);
    assert_read("", "20240{u},20240{i},{stars}", "user item rating", ROWS);
    let stored = Sandbox::assign(&["data.columns.label=null"]).read(export("", "{u},{i},{day}"));
    assert_eq!(roles(&stored.unwrap()), "user item rating");
}

#[test]
fn a_name_like_an_id_does_not_beat_a_finer_column() {
    for (header, row, offer) in [
        ("Name,zip_code,product_id", "Ann {u},{store},{i}", "user=Name"),
        ("user_id,seller_id,dish", "{u},{group},d{i}", "item=dish"),
        ("order_id,store_id,product_id", "{order},{store},{i}", "user=order_id"),
    ] {
        assert_refused(Sandbox::new().read(export(header, row)), offer);
    }
    assert_read("user,dish_id,dish,channel", "{u},{i},d{i},a|b|c", "user item - -", ROWS);
    assert_read(
        "user,dish_id,text,dwell",
        "{u},{i},ok|t{n}|t{n}|t{n},{percent}",
        "user item - -",
        ROWS,
    );
    assert_read("order_id,household_id,sku", "{order},{u},{i}", "- user item", ROWS);
}

#[test]
fn flags_with_an_unknown_name_are_in_doubt_beside_other_columns() {
    assert_asks("user,item,price,gekauft", "{u},{i},{price},0|1|1", &[160, ROWS]);
    assert_read("user,item,position,click_label", "{u},{i},{line},0|1", "user item - label", 120);
    assert_read("user,item,nonclk,clk", "{u},{i},1|0,0|1", "user item - label", 120);
    assert_read("user,item,verified_purchase,is_gift", "{u},{i},0|1,0|1|1", "user item - -", ROWS);
}

#[test]
fn a_few_negative_numbers_may_be_returns_under_any_name() {
    for name in ["ilosc", "count", "Total Price", "qty_shipped"] {
        assert_asks(&format!("user,item,{name}"), "{u},{i},-1|2|3|1", &[180, ROWS]);
    }
    assert_read("user,item,qty,amount", "{u},{i},1,-9.5|3|4", "user item quantity quantity", 160);
    assert_read("user,item,qty,netto", "{u},{i},-1|1|2,-9.5|3|4", "user item quantity -", 160);
    assert_read(
        "user,item,profit,east",
        "{u},{i},-3|4|5,-0.1234|2.3456|1.0071",
        "user item - -",
        ROWS,
    );
}

#[test]
fn states_are_in_doubt_under_any_name() {
    assert_asks("client,produit,statut", "{u},{i},annulée|livrée|livrée", &[160]);
    assert_asks("cliente,producto,estado", "{u},{i},cancelado|entregado", &[120]);
    assert_asks("user,item,Payment", "{u},{i},refunded|card|cash", &[160, ROWS]);
    assert_asks("user,item,is_returned", "{u},{i},x||", &[160, ROWS]);
    assert_asks("user,item,Cancelled at", "{u},{i},{date}||||", &[192, ROWS]);
    let words = export("user,item,label", "{u},{i},negative|positive");
    assert_refused(Sandbox::new().read(words), "data.keep.label=");
    let dates = export("user,item,refund_date", "{u},{i},{date}||");
    let data = Sandbox::assign(&["data.drop.refund_date=[]"]).read(dates).unwrap();
    assert!(!data.summary().warnings.concat().contains("data.columns.time"));
    assert_read(
        "user,item,Payment,visit",
        "{u},{i},card|cash,New|Returning",
        "user item - -",
        ROWS,
    );
    assert_read("user,item,label,Cancelled at", "{u},{i},EMI {group},", "user item - -", ROWS);
}

#[test]
fn a_status_on_the_first_line_of_each_order_must_be_filled_down() {
    let refusal =
        |row| Sandbox::new().read(export("user,item,status", row)).unwrap_err().to_string();
    let message = refusal("{u},{i},paid|||refunded||");
    assert!(message.contains("filled down") && !message.contains("--set"), "{message}");
    let message = refusal("{u},{i},|paid|refunded");
    assert!(message.contains("filled down") && message.contains("--set"), "{message}");
    assert_asks("user,item,status", "{u},{i},refunded||", &[160]);
    assert_read("user,item,status", "{u},{i},paid||", "user item -", ROWS);
}

#[test]
fn a_guessed_label_does_not_overrule_a_rating() {
    assert_asks("user,item,rating,purchased", "{u},{i},5,0|1", &[120, ROWS]);
    assert_asks("user,item,views,rating", "{u},{i},0|1|2,5", &[160, ROWS]);
    assert_asks("user,item,rating,response", "{u},{i},5,yes|||", &[60, ROWS]);
    assert_read("user,item,is_read,rating", "{u},{i},0|1,0|5", "user item label rating", 120);
}

#[test]
fn subtotals_are_no_items() {
    let data = assert_read("user,item", "c{u},p{i}|p{i}|Subtotal", "user item", 160);
    assert_says(&data, "80 rows of totals");
    let text = export("user,item", "c{u},p{i}");
    let read = |more: &str| Sandbox::new().read(format!("{text}{more}")).unwrap();
    assert_eq!(read("Total (240 rows),25\n").summary().interactions, ROWS);
    assert_eq!(read("c100,Total\nc101,Total (2020)\n").summary().interactions, ROWS + 2);
}

#[test]
fn a_date_of_the_user_is_not_the_time() {
    assert_read("user,item,account_opened", "{u},{i},{joined}", "user item -", ROWS);
    assert_read("user,item,order date", "{u},{i},{joined}", "user item time", ROWS);
    let row = |n: u32| format!("2024-01-0{},{},{}\n", 1 + n / 60, n / 3, n % 7);
    let log = format!("t_dat,user,item\n{}", String::from_iter((0..120).map(row)));
    assert_eq!(roles(&Sandbox::new().read(log).unwrap()), "time user item");
}

#[test]
fn a_refund_that_comes_long_after_the_sample_is_not_missed() {
    let rows =
        String::from_iter((0..150_000).map(|n| format!("{},{},completed,1\n", n / 9, n % 31)));
    let text = format!("user,item,status,qty\n{rows}7,99,completed,-1\n");
    assert_eq!(Sandbox::new().read(&text).unwrap().summary().rows_returned, 1);
    assert_refused(
        Sandbox::new().read(text + "7,98,cancelled,1\n"),
        "data.keep.status=[completed]",
    );
}

#[test]
fn keep_and_drop_filter_by_any_column_and_name_what_never_comes() {
    let text =
        "user,item,paid,shop.id\n1,a,TRUE,7\n1,b,false,7\n2,a,True,007\n2,b,true,7.0\n0,c,true,7\n";
    let read = |settings: &[&str]| {
        Sandbox::assign(&[settings, &["data.holdout=none"]].concat()).read(text)
    };
    let data =
        read(&["data.keep.paid=true", "data.keep.shop.id=[7]", "data.drop.1=[0, x]"]).unwrap();
    assert_eq!(listing(&data), ["1: a", "2: b"]);
    assert_says(&data, "2 rows left out by data.keep; 1 row left out by data.drop");
    assert_says(&data, "data.drop lists \"x\", which \"user\" never is");
    assert_refused(
        read(&["data.keep.item=[A]"]),
        "has no positive among its 5 rows; data.keep lists",
    );
    assert_refused(read(&["data.drop.colour=[red]"]), "has no column \"colour\"");
}

#[test]
fn a_job_with_no_label_setting_reads_as_the_first_release_did() {
    let text =
        "user,item,label,qty,day\n1,a,0,1,2024-01-02\n1,b,1,-1,2024-01-01\nNULL,a,1,1,2024-01-01\n";
    let stored = Sandbox::assign(&["data.columns.label=null"]).read(text).unwrap();
    assert_eq!((&*roles(&stored), stored.summary().interactions), ("user item - - -", 3));
    let all_rows = Sandbox::assign(&["data.columns.label=none"]).read(text).unwrap();
    assert_eq!((&*roles(&all_rows), all_rows.summary().interactions), ("user item - - time", 2));
}

#[test]
fn what_spreadsheets_and_python_add_changes_nothing() {
    let text = export("user,item,label,rating", "{u},{i},1|0,4|4||NaN");
    let data = Sandbox::new().read(format!("Report\n{text}Total,,120,\n(240 rows)\n")).unwrap();
    assert_says(&data, "60 rows with no rating taken as positive; 120 rows left out, as a label");
    assert_says(&data, "1 row of totals left out; 2 title rows");
    let json = "{\"user\": 1, \"item\": \"a\", \"rating\": NaN}\n{\"user\": 1, \"item\": \"a \"}";
    assert_says(&Sandbox::new().read(json).unwrap(), "such as \"a \" and \"a\"");
}

#[test]
fn skipping_is_neither_offered_nor_done_for_a_file_that_is_mostly_bad() {
    let text = export("user,item,rating", "{u},{i},good|bad|5");
    let message = Sandbox::new().read(&text).unwrap_err().to_string();
    assert!(message.contains("160 of the 240 rows") && !message.contains("skip"), "{message}");
    assert_refused(Sandbox::set("on_bad_row: skip").read(&text), "too many to skip");
}

#[test]
fn what_data_frames_and_databases_write_gives_one_dataset() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/files/formats");
    let read = |sandbox: &Sandbox, name: &Path| sandbox.read(fs::read(folder.join(name)).unwrap());
    let expected = read(&Sandbox::new(), "pandas.csv".as_ref()).unwrap();
    assert_eq!((expected.users(), expected.items(), expected.summary().interactions), (6, 5, 18));
    let mut files = files_ending(&folder, "");
    files.retain(|file| !file.ends_with("make.py"));
    assert_eq!(files.len(), 22);
    for file in files {
        assert_eq!(splits(&read(&Sandbox::new(), &file).unwrap()), splits(&expected), "{file:?}");
        let bytes = fs::read(&file).unwrap();
        if file.extension().is_none_or(|ending| ending != "csv" && ending != "jsonl") {
            assert!(Sandbox::new().read(&bytes[..bytes.len() * 2 / 3]).is_err(), "{file:?}");
        }
    }
    let sheet = |name| read(&Sandbox::set(&format!("sheet: {name}")), "pandas.xlsx".as_ref());
    assert_eq!(sheet("Late").unwrap().users(), 3);
    assert_refused(sheet("Orders"), "one of \"About\", \"Early\", \"Late\"");
}
