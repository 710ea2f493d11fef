#include "client/transport/addresses.h"

#include "tests/harness/status_matchers.h"

namespace embedshard::client {
namespace {

using harness::ValueOf;
using testing::ElementsAre;

TEST(AddressesTest, AListMayBeSplitAsPeopleSplitLists) {
  for (const char* list : {"a:1,b:2", "a:1, b:2", "a:1 b:2", "a:1\nb:2\n", "a:1\r\nb:2\r\n",
                           "\ta:1\tb:2 ", "a:1,b:2,", ",a:1,,b:2", "a:1;b:2;", "a:1,\n  b:2"}) {
    EXPECT_THAT(ValueOf(ParseAddresses(list, false)), ElementsAre("a:1", "b:2")) << list;
  }
}

TEST(AddressesTest, AUrlMeansItsHostAndPort) {
  for (const char* url :
       {"grpc://a:80", "GRPC://a:80", "http://a:80/", "tcp://a:80", "a:80/", "a:080", "a:http"}) {
    EXPECT_THAT(ValueOf(ParseAddresses(url, false)), ElementsAre("a:80")) << url;
  }
  EXPECT_THAT(ValueOf(ParseAddresses("grpc://[::1]:80", false)), ElementsAre("[::1]:80"));
}

TEST(AddressesTest, AUrlThatAsksForTlsIsNeverDialledInTheClear) {
  for (const char* url : {"https://a:1", "grpcs://a:1", "grpc+tls://a:1"}) {
    EXPECT_FAILS(ParseAddresses(url, false), kInvalidArgument, "tls_ca_file");
    EXPECT_THAT(ValueOf(ParseAddresses(url, true)), ElementsAre("a:1"));
  }
}

TEST(AddressesTest, WhatGrpcTakesIsLeftAsItIs) {
  for (const char* address :
       {"10.0.0.1:65535", "[::1]:1", "[fe80::1%eth0]:1", "shard_0.ml.svc.:1", "unix-1:7470",
        "dns:a:1", "dns:///a:1", "dns:///a", "dns://10.0.0.1:53/a:1", "dns:///%5B::1%5D:1",
        "ipv4:10.0.0.1:1", "ipv4:///10.0.0.1:1", "ipv6:[::1]:1", "unix:s", "unix:///run/my shard",
        "unix-abstract:s", "xds:///shard"}) {
    EXPECT_THAT(ValueOf(ParseAddresses(address, false)), ElementsAre(address));
  }
  EXPECT_THAT(ValueOf(ParseAddresses("unix:/a unix:/b", false)), ElementsAre("unix:/a", "unix:/b"));
}

TEST(AddressesTest, AMistakeIsNamedAtOnce) {
  for (const auto& [list, complaint] : std::vector<std::pair<const char*, const char*>>{
           {"", "no addresses"},
           {" ,\n", "no addresses"},
           {"a:1,b", "got address 'b' in 'a:1,b', want host:port"},
           {"7470", "want host:port"},
           {"a:", "want host:port"},
           {"[::1]", "want host:port"},
           {"unix:", "want host:port"},
           {"grpc://a", "want host:port"},
           {":7470", "with a host"},
           {"a:102137", "65535"},
           {"a:4294974766", "65535"},
           {"a:-1", "65535"},
           {"a:7470x", "65535"},
           {"a:$PORT", "65535"},
           {"grpc://a:65536", "65535"},
           {"dns:///a:102137", "65535"},
           {"ipv6:[::1]:102137", "65535"},
           {"a:0", "'ready' line"},
           {"::1:7470", "brackets"},
           {"a:1:2", "one colon"},
           {"[::g]:1", "an IP address"},
           {"10.0.0.256:1", "an IP address"},
           {"shard-0..svc:1", "an IP address"},
           {"shard-{0}:1", "an IP address"},
           {"'a:1'", "an IP address"},
           {"\xc2\xa0z:1", "\\xc2\\xa0z"},
           {"dns://a:1", "dns:///host:port"},
           {"ftp://a:1", "no scheme"},
           {"http://a:1/metrics", "path"},
           {"a-{i}:1,b:1", "the only one"},
       }) {
    EXPECT_FAILS(ParseAddresses(list, false), kInvalidArgument, complaint) << list;
  }
}

TEST(AddressesTest, EachAddressOfAPatternIsChecked) {
  EXPECT_TRUE(IsAddressPattern("grpc://a-{i}:1,\n"));
  EXPECT_FALSE(IsAddressPattern("a-{i}:1 b:1"));
  EXPECT_FALSE(IsAddressPattern("a:1"));
  EXPECT_THAT(ValueOf(ExpandAddressPattern("grpc://a-{i}:1,\n", 2, 1, false)),
              ElementsAre("a-0:1", "a-1:1"));
  EXPECT_THAT(ValueOf(ExpandAddressPattern("a{i}-{r}:1", 2, 2, false)),
              ElementsAre("a0-0:1|a0-1:1", "a1-0:1|a1-1:1"));
  EXPECT_THAT(ValueOf(ExpandAddressPattern("a{i}:1 | b{i}:1", 1, 3, false)),
              ElementsAre("a0:1|b0:1"));
  EXPECT_OK(ExpandAddressPattern("a:747{i}", 10, 1, false));
  EXPECT_FAILS(ExpandAddressPattern("a:747{i}", 11, 1, false), kInvalidArgument, "'a:74710'");
}

}  // namespace
}  // namespace embedshard::client
